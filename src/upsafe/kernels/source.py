"""Which version of the kernel this is. Importing this needs neither torch nor Triton."""

from pathlib import Path

from upsafe.hashing import digest, file_sha256

# Names the folder that kernels are compiled into. Triton's entries hold their own path, so it must not move.
CACHE_VARIABLE = "UPSAFE_KERNEL_CACHE"


def source_digest() -> str:
    """A hash of the kernels, their build and their references, so that an edit to any is built and checked again."""
    here = Path(__file__).parent
    references = [here.parent / "model" / name for name in ("experts.py", "layer.py", "routing.py", "safestart.py")]
    return digest([file_sha256(path) for path in [*sorted(here.glob("*.py")), *references]])
