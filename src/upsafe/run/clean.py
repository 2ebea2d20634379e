"""Finding what no study uses: store entries, and the folders and bundles of jobs that have left their study."""

import time
from collections.abc import Iterator
from pathlib import Path

from upsafe.errors import UserError
from upsafe.files import PARTIAL_SUFFIX, read_json
from upsafe.steps.examples import DRAFTS_RULE
from upsafe.steps.plan import STEPS
from upsafe.store import USAGE_LOG
from upsafe.study.paths import DOWNLOADS, STORE_NAME, Paths
from upsafe.study.snapshot import current_jobs

# A younger partial file may belong to a job that is still running.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def unused(results: Path) -> list[Path]:
    """Return the paths that no current job of any study uses. A study whose folder was deleted has no jobs."""
    store = results / STORE_NAME
    if not store.is_dir():
        raise UserError(f"there is no store at {store}; run this in the folder where you run snakemake")
    used: set[Path] = set()
    found: list[Path] = []
    for paths in (Paths(folder) for folder in sorted(results.iterdir())):
        if any(paths.launches.glob("*.json")):
            current = {paths.work(job) for job in current_jobs(paths)}
            used |= {store / entry for folder in current for entry in _entries_used(folder)}
            # Parents too: if a rule has gained a wildcard, its jobs' folders are inside its earlier job's folder.
            kept = current | {folder.parent for folder in current}
            found += [log.parent for log in paths.work("").rglob(USAGE_LOG) if log.parent not in kept]
            bundles = {paths.bundle(*job.split("/")[1:]) for job in current_jobs(paths) if job.startswith("bundle/")}
            found += [folder for folder in paths.root.glob("bundles/*/*") if _is_left_behind(paths, folder, bundles)]
    found += [
        entry
        for kind in (*STEPS, DRAFTS_RULE, DOWNLOADS)
        for entry in (store / kind).glob("[!.]*")
        if entry not in used
    ]
    abandoned = [path for path in store.rglob(f"*{PARTIAL_SUFFIX}") if _is_abandoned(path)]
    return sorted(found + [path for path in abandoned if path.parent not in found])


def size_in_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def _entries_used(job_folder: Path) -> Iterator[str]:
    if (log := job_folder / USAGE_LOG).is_file():
        yield from log.read_text(encoding="utf-8").split()
    if (summary := job_folder / "source.json").is_file():
        yield f"{DOWNLOADS}/{read_json(summary)['sha256']}"


def _is_left_behind(paths: Paths, bundle: Path, current: set[Path]) -> bool:
    """A bundle that no job of the study wrote is the user's own, and is kept."""
    return bundle not in current and paths.work("bundle", *bundle.parts[-2:]).is_dir()


def _is_abandoned(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS
