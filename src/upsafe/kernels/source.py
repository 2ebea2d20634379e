"""Which version of the kernel this is. Importing this needs neither torch nor Triton."""

from pathlib import Path

from upsafe.hashing import digest, file_sha256


def source_digest() -> str:
    """A hash of the kernel, its build and its reference, so that an edit to any of them is built and checked again."""
    here = Path(__file__).parent
    return digest([file_sha256(path) for path in [*sorted(here.glob("*.py")), here.parent / "model" / "routing.py"]])
