"""The cards that a job was given, and what it used of them."""

import socket
import sys

from upsafe.errors import UserError
from upsafe.study.cards import allowed_cards
from upsafe.study.site import SITE_FILE, Site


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
