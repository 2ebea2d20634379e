"""Python runs this as it starts. It hands a job, or an `upsafe` command, to `server.py`."""

import json
import os
import socket
import sys

_COMMAND = [word for word in sys.orig_argv[1:] if word != "-P"]

if _COMMAND and ("/workflow/scripts/" in _COMMAND[0] or _COMMAND[0].endswith("/bin/upsafe")):
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rw") as lines:
        server.connect(os.environ["WARM_SOCKET"])
        socket.send_fds(server, [b"."], [0, 1, 2])
        print(json.dumps([_COMMAND, os.getcwd(), dict(os.environ)]), file=lines, flush=True)  # noqa: PTH109
        os._exit(int(lines.readline() or 1))
