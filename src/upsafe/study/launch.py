"""The snapshot of a study that its jobs read, so that editing the config during a run changes nothing in it."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from upsafe.files import read_json, write_json
from upsafe.study.paths import Paths
from upsafe.study.plan import Plan
from upsafe.study.schema import Study

# Jobs find the snapshot through the environment: in the command, its name would make Snakemake rerun everything.
LAUNCH_VARIABLE = "UPSAFE_LAUNCH"


@dataclass(frozen=True)
class Launch:
    study: Study
    forced: frozenset[str]
    # By the clock of the file system, which on a cluster need not be this machine's.
    started: float

    @classmethod
    def read(cls, path: Path) -> Self:
        snapshot = read_json(path)
        return cls(Study.model_validate(snapshot["study"]), frozenset(snapshot["forced"]), path.stat().st_mtime)


def write_launch(plan: Plan, forced_jobs: Iterable[str]) -> Path:
    path = plan.paths.launches / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    snapshot = {
        "format_version": 1,
        "study": plan.study.model_dump(mode="json"),
        "jobs": list(plan.fingerprints),
        "forced": sorted(forced_jobs),
    }
    write_json(path, snapshot)
    return path


def export_library(snapshot: Path) -> Path:
    """A folder for a conda environment's PYTHONPATH. It holds this library alone, and none of the driver's packages."""
    folder = snapshot.with_suffix(".library").resolve()
    folder.mkdir()
    (folder / "upsafe").symlink_to(Path(__file__).resolve().parents[1])
    return folder


def latest_jobs(paths: Paths) -> set[str]:
    """The jobs of a study as it was last launched."""
    return set(read_json(max(paths.launches.glob("*.json")))["jobs"])
