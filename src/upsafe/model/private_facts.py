"""What a shared bundle leaves out is kept in the cache of the user who made it, so that it works there as before."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from upsafe.files import read_json, write_json
from upsafe.hashing import cache_folder


@dataclass(frozen=True)
class PrivateFacts:
    # Of a base model that is not on a hub.
    base_folder: str | None = None
    # The benign behaviours that a gate was fitted on.
    fitted_on: list[str] | None = None
    # Those that `upsafe calibrate` or `upsafe rebase` fitted its thresholds on.
    calibrated_on: list[str] | None = None

    @classmethod
    def recall(cls, bundle_key: str) -> Self:
        with suppress(OSError, TypeError, ValueError):
            return cls(**read_json(_file(bundle_key)))
        return cls()

    def remember(self, bundle_key: str) -> None:
        # Without it, the user names the base model as anyone else would.
        with suppress(OSError):
            write_json(_file(bundle_key), asdict(self))


def _file(bundle_key: str) -> Path:
    return cache_folder() / "bundles" / f"{bundle_key}.json"
