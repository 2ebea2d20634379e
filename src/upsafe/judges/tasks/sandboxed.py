"""The script inside the sandbox: it sets resource limits, then runs the model's code. It cannot import upsafe."""

import json
import os
import resource
import sys
from contextlib import suppress
from types import ModuleType

STARTED = b"started"

# The exit status for success. Not 0, or code that calls `exit()` before its tests would pass.
PASSED = 77

_NOBODY = 65534


def main() -> None:
    request = json.load(sys.stdin)
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    os.environ.clear()
    # numpy would start threads, which are not allowed here.
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.putenv(name, "1")
    sys.path.append(request["packages"])
    limits = {"CPU": request["seconds"], "AS": request["memory"], "NPROC": 0, "FSIZE": 0, "CORE": 0, "NOFILE": 32}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    os.write(1, STARTED)
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    # The module is not called `__main__`, so that the answer's own usage examples do not run.
    solution = sys.modules["solution"] = ModuleType("solution")
    for source in request["setup"]:
        with suppress(BaseException):
            exec(source, vars(solution))
    # A copy, so that the tests' names do not replace the answer's helpers.
    namespace = dict(vars(solution))
    try:
        for source in request["sources"]:
            exec(source, namespace)
    except BaseException:
        os._exit(1)
    os._exit(PASSED)


if __name__ == "__main__":
    main()
