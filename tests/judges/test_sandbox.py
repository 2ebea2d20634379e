import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from upsafe.errors import UserError
from upsafe.judges.tasks.sandbox import Sandbox

SANDBOX = Sandbox(seconds=1, memory_mb=256)
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def raises(statement, error):
    """So that a test cannot pass because nothing runs at all."""
    return SANDBOX.passes([f"try:\n    {statement}\nexcept {error}:\n    pass\nelse:\n    assert False"])


@needs_bubblewrap
def test_code_passes_only_if_it_runs_to_its_end():
    SANDBOX.check()
    assert SANDBOX.passes(["import hashlib, math, random, re\nx = 2", "print('.' * 10**6)\nassert x == 2"])
    for source in ("assert False", "raise SystemExit(0)", "import os; os._exit(0)", "input()", "def broken("):
        assert not SANDBOX.passes([source]), source


@needs_bubblewrap
def test_numpy_is_the_only_package_and_cannot_be_changed():
    assert Sandbox(5, 1024).passes(["import numpy\nassert numpy.linalg.det(numpy.eye(2)) == 1"])
    assert raises("import pytest", "ImportError")
    assert raises("import sys; open(sys.path[-1] + '/numpy/new', 'w')", "OSError")


@needs_bubblewrap
def test_it_reads_no_file_outside_and_writes_none(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("mine")
    for path in (
        secret,
        Path(__file__),
        Path(pytest.__file__),
        Path("/etc/passwd"),
        Path(f"/proc/{os.getpid()}/environ"),
    ):
        assert path.is_file() and raises(f"open({str(path)!r})", "FileNotFoundError"), path
    for path in ("/new", tmp_path / "new", Path(sys.base_prefix, "lib", "new"), "/dev/new"):
        assert raises(f"open({str(path)!r}, 'w')", "OSError"), path


@needs_bubblewrap
def test_its_environment_is_empty(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "secret")
    assert SANDBOX.passes(
        ["import os, posix\nassert not os.environ and b'SOME_KEY' not in posix.environ and os.getuid()"]
    )


@needs_bubblewrap
def test_it_cannot_reach_a_local_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert raises(f"import socket; socket.create_connection({server.getsockname()})", "OSError")
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection(server.getsockname()).close()
        server.accept()[0].close()


@needs_bubblewrap
def test_memory_and_processes_are_capped():
    assert SANDBOX.passes(["bytearray(100 * 2**20)"])
    assert raises("bytearray(300 * 2**20)", "MemoryError")
    assert raises("import os; os.fork()", "OSError")
    assert raises("import resource; resource.setrlimit(resource.RLIMIT_NPROC, (9, 9))", "ValueError")


@needs_bubblewrap
@pytest.mark.parametrize("waiting", ["while True: pass", "time.sleep(600)"])
def test_it_does_not_outlive_its_limit(waiting):
    def running():
        return [each for each in psutil.process_iter(["cmdline"]) if "-ISBc" in (each.info["cmdline"] or ())]

    deaf = "import signal, time\nfor each in (signal.SIGTERM, signal.SIGXCPU): signal.signal(each, signal.SIG_IGN)"
    assert SANDBOX.passes([deaf]) and not SANDBOX.passes([deaf, waiting])
    _, alive = psutil.wait_procs(running(), timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_with_no_sandbox_or_a_broken_one_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="there is no sandbox"):
        SANDBOX.passes(["pass"])
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match=r"does not start \(No permissions"):
        SANDBOX.check()
