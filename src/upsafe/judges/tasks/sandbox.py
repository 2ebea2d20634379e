"""Running a model's Python under bubblewrap. It sees the interpreter, numpy and the system's libraries alone."""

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

# Each raises unless the sandbox holds.
_PROBE = """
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
    """`seconds` are of CPU time, so that a busy machine fails no right answer. A sleeper gets a few times as long."""

    seconds: int
    memory_mb: int

    def check(self) -> None:
        if not self.passes([_PROBE]):
            raise UserError(f"generated code is not run: the sandbox does not hold here; {_HINT}")

    def passes(self, sources: Sequence[str], setup: Sequence[str] = ()) -> bool:
        """Whether the sources run to their end, one after another in one namespace.

        That starts as a copy of what `setup` has defined. A part of `setup` that fails is passed over.
        """
        caps = {"seconds": self.seconds, "memory": self.memory_mb << 20}
        order = json.dumps({"setup": setup, "sources": sources, "packages": str(_numpy().parent), **caps}).encode()
        try:
            run = subprocess.run(_command(), input=order, capture_output=True, env={}, timeout=3 * self.seconds + 2)
        except subprocess.TimeoutExpired as error:
            if error.stdout != sandboxed.STARTED:
                raise
            return False
        # Otherwise a sandbox that cannot start would pass for a model that cannot code.
        if run.stdout != sandboxed.STARTED:
            reason = one_line(run.stderr.decode(errors="replace"))[-200:]
            raise UserError(f"generated code is not run: the sandbox does not start ({reason}); {_HINT}")
        return run.returncode == sandboxed.PASSED


def _command() -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(f"generated code is not run: there is no sandbox; {_HINT}")
    python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    apart = [f"--unshare-{name}" for name in ("ipc", "pid", "net", "uts", "cgroup-try")]
    # Root is exempt from the cap on processes, also inside a user namespace. So it keeps the right to become nobody.
    as_root = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    apart += as_root if os.getuid() == 0 else ["--unshare-user"]
    program = Path(sandboxed.__file__).read_text(encoding="utf-8")
    mounts = [argument for mount in _mounts(python) for argument in mount]
    return [bwrap, *apart, "--die-with-parent", "--new-session", *mounts, "--chdir", "/", python, "-ISBc", program]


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
    # Made first, since bubblewrap would make them private to root.
    yield from (("--dir", str(folder)) for folder in sorted({up for path in paths for up in path.parents}))
    yield from (("--ro-bind", str(path), str(path)) for path in paths)


def _numpy() -> Path:
    """Right answers often use it, and so do some benchmarks' tests."""
    spec = find_spec("numpy")
    assert spec and spec.origin
    return Path(spec.origin).parent.resolve()
