"""Runs scripts in forks of a process that has imported the large libraries, and nothing of upsafe.

Those imports take nine tenths of a tiny job's time. The demo, and the jobs on Slurm, start as a user's do.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

LIBRARIES = [
    "torch",
    "peft",
    "pandas",
    "pyarrow.parquet",
    "scipy.stats",
    "statsmodels.stats.multitest",
    "sklearn.linear_model",
    "matplotlib.figure",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]


def serve(listener):
    """Returns only in a fork, with what that is to run. The server ends when its standard input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            return supervise(client)
        client.close()
    os._exit(0)


def supervise(client):
    """The script dies with its client, so that a test can kill a job."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    order = json.loads(client.makefile().readline())
    if not (script := os.fork()):
        return streams, *order
    while not (ended := os.waitpid(script, os.WNOHANG))[0]:
        if select.select([client], [], [], 0.02)[0]:
            os.kill(script, signal.SIGKILL)
            os._exit(0)
    client.sendall(b"%d\n" % (os.waitstatus_to_exitcode(ended[1]) % 256))
    os._exit(0)


def become(streams, command, folder, environment):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].set_num_threads(int(environment.get("OMP_NUM_THREADS", os.cpu_count())))
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
