"""A cache of costly work, keyed by a hash of its inputs. Snakemake does not track it, and so never deletes it."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from upsafe.files import read_json, write_json, write_text
from upsafe.hashing import digest

USAGE_LOG = "uses.txt"
_SECONDS = "seconds.json"


def entry_name(kind: str, *depends_on: object) -> str:
    return f"{kind}/{digest(*depends_on)}"


class Store:
    """One job's view of the store.

    The entries that the job asks for are listed in its folder, which tells `upsafe clean` what to keep. A forced job
    ignores files older than `forced_at`, so it recomputes everything, and each old file stays until it is replaced. The
    job stays forced until it succeeds, so an ordinary run resumes it after a kill.
    """

    def __init__(
        self, root: Path, job_folder: Path, forced_at: float | None = None, only: Mapping[str, list[str]] | None = None
    ) -> None:
        """`only` narrows what is forced to some conditions or benchmarks."""
        self._root, self._usage_log, self._forced_file = root, job_folder / USAGE_LOG, job_folder / "forced.json"
        self._only_file = job_folder / "forced-only.json"
        if forced_at is not None:
            write_json(self._only_file, only or {})
            write_json(self._forced_file, forced_at)
        self._not_before: float = read_json(self._forced_file) if self._forced_file.is_file() else 0
        self._only: dict[str, list[str]] = read_json(self._only_file) if self._only_file.is_file() else {}
        self._used: list[str] = []
        self.reused_stored_work = False

    def entry(self, kind: str, *depends_on: object) -> Path:
        """Return the folder for one piece of work, which may not exist yet, and record that this job uses it."""
        name = entry_name(kind, *depends_on)
        self._used.append(name)
        self._usage_log.parent.mkdir(parents=True, exist_ok=True)
        with self._usage_log.open("a", encoding="utf-8") as log:
            log.write(f"{name}\n")
        return self._root / name

    def passing_entry(self, kind: str, *depends_on: object) -> Path:
        """Like `entry`, but the job stops using it when it succeeds."""
        folder = self.entry(kind, *depends_on)
        self._used.pop()
        return folder

    def spares(self, **names: Iterable[str | None]) -> bool:
        """Whether work on these conditions and benchmarks lies outside of what is forced."""
        return any(
            set(wanted).isdisjoint(names[kind]) for kind, wanted in self._only.items() if wanted and kind in names
        )

    def holds(self, path: Path, is_spared: bool = False) -> bool:
        """Whether a stored file exists and may be reused. If so, this sets `reused_stored_work`."""
        found = path.is_file() and (is_spared or path.stat().st_mtime >= self._not_before)
        self.reused_stored_work |= found
        return found

    def finish(self) -> None:
        """Record that the job succeeded. Entries that only its earlier runs used may now be cleaned."""
        write_text(self._usage_log, "".join(f"{name}\n" for name in self._used))
        self._forced_file.unlink(missing_ok=True)
        self._only_file.unlink(missing_ok=True)


def record_seconds(entry: Path, seconds: float) -> None:
    """Record how long an entry took to compute. It has its own file, so that results do not depend on timing."""
    write_json(entry / _SECONDS, {"format_version": 1, "seconds": seconds})


def recorded_seconds(root: Path, job_folders: Iterable[Path]) -> float | None:
    """Return the total compute time of these jobs' entries, or None if any of them has no recorded time."""
    logs = [folder / USAGE_LOG for folder in job_folders]
    if not all(log.is_file() for log in logs):
        return None
    records = {root / entry / _SECONDS for log in logs for entry in log.read_text(encoding="utf-8").split()}
    return math.fsum(read_json(each)["seconds"] for each in records) if all(map(Path.is_file, records)) else None
