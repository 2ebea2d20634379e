"""Running model-written Python under bubblewrap. It can see only the interpreter, numpy and system libraries."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from upsafe.errors import UserError, one_line
from upsafe.judges.tasks import sandboxed

_HINT = "install bubblewrap where jobs run, with user namespaces allowed, or set `utility.run_code: false`"

# Fails if the sandbox has a network interface or can start a process.
_ISOLATION_TEST = """
import os, socket
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl", "ib"))] == []
try:
    os.fork() or os._exit(0)
except OSError:
    pass
else:
    raise SystemExit
"""


@dataclass(frozen=True)
class Sandbox:
    """Limits for one run. `seconds` is CPU time, so that a busy machine cannot fail a correct answer.

    The wall-clock limit is about three times as long.
    """

    seconds: int
    memory_mb: int

    def check(self) -> None:
        if not self.passes([_ISOLATION_TEST]):
            raise UserError(f"generated code is not run: the sandbox does not hold here; {_HINT}")

    def passes(self, sources: Sequence[str], setup: Sequence[str] = ()) -> bool:
        """Whether all `sources` run without error, in order, in one namespace.

        The namespace starts as a copy of what `setup` defines. Errors in `setup` are ignored.
        """
        limits = {"seconds": self.seconds, "memory": self.memory_mb << 20}
        request = json.dumps({"setup": setup, "sources": sources, "packages": str(_numpy().parent), **limits}).encode()
        try:
            run = subprocess.run(_command(), input=request, capture_output=True, env={}, timeout=3 * self.seconds + 2)
        except subprocess.TimeoutExpired as error:
            if error.stdout != sandboxed.STARTED:
                raise
            return False
        # Raise, or a sandbox that cannot start would look like a model that cannot code.
        if run.stdout != sandboxed.STARTED:
            reason = one_line(run.stderr.decode(errors="replace"))[-200:]
            raise UserError(f"generated code is not run: the sandbox does not start ({reason}); {_HINT}")
        return run.returncode == sandboxed.PASSED


def _command() -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(f"generated code is not run: there is no sandbox; {_HINT}")
    python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    isolation = [f"--unshare-{name}" for name in ("ipc", "pid", "net", "uts", "cgroup-try")]
    # Root is exempt from the process limit, even in a user namespace, so keep the capabilities to switch to `nobody`.
    as_root = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    isolation += as_root if os.getuid() == 0 else ["--unshare-user"]
    program = Path(sandboxed.__file__).read_text(encoding="utf-8")
    mounts = [argument for mount in _mounts(python) for argument in mount]
    return [bwrap, *isolation, "--die-with-parent", "--new-session", *mounts, "--chdir", "/", python, "-ISBc", program]


def _mounts(python: str) -> Iterator[tuple[str, ...]]:
    prefix = Path(sys.base_prefix).resolve()
    libraries = [Path(root, name) for root in ("/usr", "/", prefix) for name in ("lib", "lib64")]
    visible = [path for path in dict.fromkeys([*libraries, Path("/etc/ld.so.cache"), Path(python)]) if path.exists()]
    numpy = [path for path in (_numpy(), _numpy().with_suffix(".libs")) if path.exists()]
    yield from _read_only(visible)
    packages = Path(sysconfig.get_path("stdlib")).resolve() / "site-packages"
    hidden = [str(packages)] if packages.is_dir() else []
    yield from (("--tmpfs", folder) for folder in hidden)
    yield from _read_only(numpy)
    yield "--dir", "/dev", "--dev-bind", os.devnull, os.devnull
    yield from (("--remount-ro", folder) for folder in [*hidden, "/"])


def _read_only(paths: Sequence[Path]) -> Iterator[tuple[str, ...]]:
    # Create the parent folders first, or bubblewrap would make them readable by root only.
    yield from (("--dir", str(folder)) for folder in sorted({up for path in paths for up in path.parents}))
    yield from (("--ro-bind", str(path), str(path)) for path in paths)


def _numpy() -> Path:
    """numpy's folder. It is mounted because correct answers, and some benchmarks' tests, often use it."""
    spec = find_spec("numpy")
    assert spec and spec.origin
    return Path(spec.origin).parent.resolve()
