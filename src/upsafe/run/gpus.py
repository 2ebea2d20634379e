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

# The driver's groups of cards, as in "0,1 2,3". A job takes one, and then unsets this.
SEATS_VARIABLE = "UPSAFE_JOB_SEATS"


def seats(cards_a_job: int) -> list[str]:
    """The groups of cards on which jobs can run side by side. Empty without a GPU."""
    cards = _visible_cards()
    size = min(cards_a_job, len(cards)) or 1
    return [",".join(cards[start : start + size]) for start in range(0, len(cards) - size + 1, size)]


def allowed_cards() -> list[str]:
    """Those that the variable names. Slurm writes NoDevFiles for none."""
    named = os.environ.get(VISIBLE_VARIABLE, "").replace(" ", "").split(",")
    return [card for card in named if card not in ("", "-1", "NoDevFiles")]


def move_to_a_free_seat() -> None:
    """The job starts again, since an import may have made CUDA look at the cards already."""
    if len(offered := os.environ.pop(SEATS_VARIABLE, "").split()) > 1:
        seat = _take_seat(offered, Path(tempfile.gettempdir(), f"upsafe-cards-{os.getuid()}"))
        say(f"{' '.join(sys.argv[1:])}: on card {seat}")
        os.execve(sys.executable, [sys.executable, "-P", *sys.argv], os.environ | {VISIBLE_VARIABLE: seat})


def _take_seat(offered: list[str], folder: Path) -> str:
    """It is this process's until that ends, through any `exec`. If all are taken, jobs share them in turn."""
    folder.mkdir(parents=True, exist_ok=True)
    turns = ((seat, sharers) for sharers in count() for seat in offered)
    return next(seat for seat, sharers in turns if _locked(folder / f"{quote(seat, safe='')}.{sharers}.lock"))


def _locked(path: Path) -> bool:
    lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    os.set_inheritable(lock, True)
    return True


def _visible_cards() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if VISIBLE_VARIABLE in os.environ:
        return allowed_cards()
    # By their ids, since CUDA may number them in another order.
    listed = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if listed.returncode else listed.stdout.split()


def allocated_cards(site: Site) -> int:
    """For a Slurm job that asked for a GPU. On a CPU it would hold its allocation for days, and store other results."""
    import torch

    cards = len(allowed_cards())
    if site.allow_cpu_fallback:
        return max(cards, 1)
    start = f"this job asked for a GPU and has none on {socket.gethostname()}"
    if not cards:
        raise UserError(f"{start}: Slurm set no CUDA_VISIBLE_DEVICES; check gres and gpu_partition in {SITE_FILE}")
    if not torch.cuda.is_available():
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise UserError(f"{start} that torch can use: torch {torch.__version__} {cause}; run `upsafe doctor --gpu`")
    return cards


def card_used() -> tuple[str | None, int]:
    """The card's name and this process's peak of memory on it. No name if others did the work, as on several cards."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or not (peak := torch.cuda.max_memory_reserved()):
        return None, 0
    return torch.cuda.get_device_name(), peak
