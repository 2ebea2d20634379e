"""What a job notes of its latest run: for `upsafe status` and `upsafe plan`, and to tell whose results these are."""

from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from upsafe.files import read_json, write_json
from upsafe.study.paths import Paths


@dataclass(frozen=True)
class Record:
    state: Literal["running", "done", "failed"]
    host: str
    process: int
    on_slurm: bool
    fingerprint: str
    pin: str | None
    error: str = ""
    seconds: float = 0
    # Only of a run on a GPU that took nothing from the store.
    card: str | None = None
    card_bytes: int = 0
    # The hash of each input and output, once it is done.
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: Paths, job: str) -> Self | None:
        if not (path := paths.record(job)).is_file():
            return None
        return cls(**{key: value for key, value in read_json(path).items() if key in cls.__dataclass_fields__})

    def write(self, paths: Paths, job: str) -> None:
        write_json(paths.record(job), {"format_version": 1, **asdict(self)})
