"""Run a command, then print its time and the peak memory of all its processes together.

python benchmarks/run_cost.py make demo
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

SECONDS_BETWEEN_SAMPLES = 0.2


def resident_bytes(root: psutil.Process) -> int:
    """Pages that processes share are counted for each, so this is an upper bound."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def main() -> int:
    started, peak = time.monotonic(), 0
    with subprocess.Popen(sys.argv[1:]) as command:
        while command.poll() is None:
            peak = max(peak, resident_bytes(psutil.Process(command.pid)))
            time.sleep(SECONDS_BETWEEN_SAMPLES)
    print(f"{time.monotonic() - started:.1f} s, at most {peak / 1e9:.2f} GB", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
