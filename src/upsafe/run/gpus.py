"""Giving each job its GPUs, on one machine and under Slurm, and recording what it used of them."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from urllib.parse import quote

from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.study.site import SITE_FILE, Site

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"

# This machine's GPU slots, as in "0,1 2,3". A job takes one, and then unsets the variable.
SLOTS_VARIABLE = "UPSAFE_JOB_GPU_SLOTS"


def gpu_slots(gpus_per_job: int) -> list[str]:
    """Divide this machine's GPUs into slots, each for one job at a time. Empty without a GPU."""
    gpus = _visible_gpus()
    size = min(gpus_per_job, len(gpus)) or 1
    return [",".join(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]


def allowed_gpus() -> list[str]:
    """The GPUs in CUDA_VISIBLE_DEVICES. Slurm writes NoDevFiles for none."""
    named = os.environ.get(VISIBLE_VARIABLE, "").replace(" ", "").split(",")
    return [gpu for gpu in named if gpu not in ("", "-1", "NoDevFiles")]


def take_gpu_slot() -> None:
    """Restart this job on a free slot. It has to restart, since an import may have initialised CUDA already."""
    if len(offered := os.environ.pop(SLOTS_VARIABLE, "").split()) > 1:
        slot = _lock_slot(offered, Path(tempfile.gettempdir(), f"upsafe-gpus-{os.getuid()}"))
        say(f"{' '.join(sys.argv[1:])}: on GPU {slot}")
        os.execve(sys.executable, [sys.executable, "-P", *sys.argv], os.environ | {VISIBLE_VARIABLE: slot})


def _lock_slot(offered: list[str], folder: Path) -> str:
    """The lock lasts until this process ends, through any `exec`. If all slots are taken, jobs share them evenly."""
    folder.mkdir(parents=True, exist_ok=True)
    turns = ((slot, sharers) for sharers in count() for slot in offered)
    return next(slot for slot, sharers in turns if _locked(folder / f"{quote(slot, safe='')}.{sharers}.lock"))


def _locked(path: Path) -> bool:
    lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    os.set_inheritable(lock, True)
    return True


def _visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if VISIBLE_VARIABLE in os.environ:
        return allowed_gpus()
    # By UUID, since CUDA may number them in another order.
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if listed.returncode else listed.stdout.split()


def allocated_gpus(site: Site) -> int:
    """How many GPUs this Slurm job has. None is an error: on a CPU it would take days, and give different results."""
    import torch

    gpus = len(allowed_gpus())
    if site.allow_cpu_fallback:
        return max(gpus, 1)
    start = f"this job asked for a GPU and has none on {socket.gethostname()}"
    if not gpus:
        raise UserError(f"{start}: Slurm set no CUDA_VISIBLE_DEVICES; check gres and gpu_partition in {SITE_FILE}")
    if not torch.cuda.is_available():
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise UserError(f"{start} that torch can use: torch {torch.__version__} {cause}; run `upsafe doctor --gpu`")
    return gpus


def gpu_used() -> tuple[str | None, int]:
    """The GPU's name and this process's peak memory on it. No name if worker processes did the work."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or not (peak := torch.cuda.max_memory_reserved()):
        return None, 0
    return torch.cuda.get_device_name(), peak
