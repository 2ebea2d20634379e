"""Quick starts for the workflow's tests; see `server.py`."""

import atexit
import os
import socket
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent


@cache
def environment(python):
    """The variables that lead jobs and commands to a server, which ends with these tests."""
    # A socket's path has to be short.
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    with socket.create_server(path := f"{folder.name}/socket", family=socket.AF_UNIX) as listener:
        command = [python, "-P", HERE / "server.py", str(listener.fileno())]
        variables = os.environ | {"TRITON_INTERPRET": "0"}
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables)
    atexit.register(folder.cleanup)
    atexit.register(server.stdin.close)
    return {"PYTHONPATH": str(HERE), "WARM_SOCKET": path}
