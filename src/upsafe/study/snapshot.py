"""What a run records: the snapshot of the study that its jobs read, and each job's record of its latest run."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal, Self

from upsafe.files import read_json, write_json, write_text
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.study.site import Site

# Jobs find the snapshot through the environment: in the command, its name would make Snakemake rerun everything.
SNAPSHOT_VARIABLE = "UPSAFE_LAUNCH"

# Set if some jobs run in vLLM's environment: its Python, and the folder from which it imports upsafe.
VLLM_PYTHON_VARIABLE, LIBRARY_VARIABLE = "UPSAFE_JOB_VLLM_PYTHON", "UPSAFE_JOB_LIBRARY"

# Set by `upsafe launch`. A requeued driver repeats its -R, and must not start the forced jobs over.
FIRST_START_VARIABLE = "UPSAFE_FIRST_START"
# Set by `upsafe rerun`, to the JSON of `Snapshot.forced_only`.
FORCED_ONLY_VARIABLE = "UPSAFE_FORCED_ONLY"


@dataclass(frozen=True)
class Snapshot:
    name: str
    study: Study
    forced: frozenset[str]
    snakemake_version: str
    # When the run started, by the clock of the file system, which on a cluster need not be this machine's.
    started: float
    fingerprints: dict[str, str]
    site: Site | None
    # For each job, the user's own files with their hashes, and its inputs and outputs.
    local_files: dict[str, dict[str, str]]
    job_files: dict[str, list[str]]
    # The `conditions` and `benchmarks` whose answers the forced jobs make again. An empty list stands for all.
    forced_only: dict[str, list[str]]

    @classmethod
    def read(cls, path: Path) -> Self:
        snapshot = read_json(path)
        study = Study.model_validate(snapshot["study"])
        site = Site.model_validate(snapshot["site"]) if snapshot.get("site") else None
        forced, fingerprints = frozenset(snapshot["forced"]), snapshot["fingerprints"]
        files = snapshot["local_files"], snapshot["job_files"], snapshot.get("forced_only", {})
        return cls(path.name, study, forced, snapshot["snakemake"], path.stat().st_mtime, fingerprints, site, *files)


def write_snapshot(
    path: Path,
    pinned: Study,
    site: Site | None,
    fingerprints: Mapping[str, str],
    *,
    forced: Iterable[str] = (),
    snakemake_version: str = "",
    local_files: Mapping[str, dict[str, str]] | None = None,
    job_files: Mapping[str, list[str]] | None = None,
) -> None:
    snapshot = {
        "format_version": 1,
        "study": pinned.model_dump(mode="json"),
        "site": site and site.model_dump(mode="json"),
        "jobs": list(fingerprints),
        "fingerprints": fingerprints,
        "forced": sorted(forced),
        "forced_only": json.loads(os.environ.get(FORCED_ONLY_VARIABLE, "{}")),
        "snakemake": snakemake_version,
        "local_files": local_files or {},
        "job_files": job_files or {},
    }
    write_json(path, snapshot)
    if first_start := os.environ.get(FIRST_START_VARIABLE):
        os.utime(path, (float(first_start),) * 2)


def export_library(snapshot: Path) -> Path:
    """A folder for another environment's PYTHONPATH. It holds this library alone, and none of the driver's packages."""
    folder = snapshot.with_suffix(".library").resolve()
    if folder.exists():
        return folder
    installed = distribution("upsafe")
    # vLLM finds the plugin through these.
    for name in ("METADATA", "entry_points.txt"):
        write_text(folder / f"upsafe-{installed.version}.dist-info" / name, installed.read_text(name) or "")
    (folder / "upsafe").symlink_to(Path(__file__).resolve().parents[1])
    return folder


def current_jobs(paths: Paths) -> set[str]:
    """The jobs of the launch that wrote the report, and of every later one.

    The latest launch is not enough. It may come from a mistaken edit of the config, and once that is undone, Snakemake
    has nothing to do and records no new launch.
    """
    first = paths.reported_launch.read_text(encoding="utf-8") if paths.reported_launch.is_file() else ""
    return {job for path in paths.launches.glob("*.json") if path.name >= first for job in read_json(path)["jobs"]}


@dataclass(frozen=True)
class JobRecord:
    state: Literal["running", "done", "failed"]
    host: str
    process: int
    on_slurm: bool
    fingerprint: str
    pin: str | None
    error: str = ""
    seconds: float = 0
    # The GPU's name and peak memory. Set only if the job ran on one and took nothing from the store.
    card: str | None = None
    card_bytes: int = 0
    # The hash of each input and output, once it is done.
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: Paths, job: str) -> Self | None:
        if not (path := paths.job_record(job)).is_file():
            return None
        return cls(**{key: value for key, value in read_json(path).items() if key in cls.__dataclass_fields__})

    def write(self, paths: Paths, job: str) -> None:
        write_json(paths.job_record(job), {"format_version": 1, **asdict(self)})
