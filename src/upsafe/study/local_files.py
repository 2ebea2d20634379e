"""The user's own files that each job reads. They can be edited at any time, so a job checks them before it writes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from upsafe.attacks.attack import Attack
from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.files import CHECKS_BEFORE_WRITING
from upsafe.hashing import file_state, remembered_sha256
from upsafe.judges.judge import Judge
from upsafe.model.folder import model_files
from upsafe.study.model import Model
from upsafe.study.paths import RESULTS
from upsafe.study.registry import class_file
from upsafe.study.schema import ROLES, Study

Entry = Defence | Attack | Judge
_HINT = "let it be, and run again; finished work is kept"


def files_in(entry: Entry, listed: Iterable[Path] | None = None) -> list[Path]:
    """The entry's `local_files`, with each folder replaced by the files in it."""
    paths = [Path(each) for each in (entry.local_files() if listed is None else listed)]
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"{entry.name}: its local file {missing[0]} is missing")
    return [file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]


def _in_folder(folder: Path) -> Iterator[Path]:
    """Leaves out what Python, an editor or the study itself writes there."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__pycache__")) and path.resolve() != RESULTS.resolve():
            yield from _in_folder(path) if path.is_dir() else [path]


def all_local_files(study: Study) -> list[Path]:
    sources = [file for role in ROLES for each in study.sources(role) for file in (each.path, each.without) if file]
    models = [file for model in study.models for file in files_of_model(model)]
    return [*sources, *models, *files_of_entries(_entries(study))]


def files_of_model(model: Model) -> list[Path]:
    return [*(model_files(model.path) if model.path else ()), *(files_in(model.adapter) if model.adapter else ())]


def files_of_entries(entries: Iterable[Entry]) -> list[Path]:
    return [file for entry in entries for file in (*files_in(entry), class_file(entry)) if file]


def class_and_bundle_files(study: Study) -> list[Path]:
    """The files of the user's own classes and of existing bundles, which the tables and the report describe."""
    return [*filter(None, map(class_file, _entries(study))), *files_of_entries(study.existing_bundles)]


def hashes_of(files: Iterable[Path]) -> dict[str, str]:
    return {str(file): remembered_sha256(file) for file in files if file.is_file()}


@dataclass(frozen=True)
class FileWatch:
    """Once started, it stops every write of this job if one of the files was edited, even if the edit was undone."""

    states: dict[Path, tuple[int, ...]]

    def start(self) -> None:
        if self._check not in CHECKS_BEFORE_WRITING:
            CHECKS_BEFORE_WRITING.append(self._check)

    def _check(self) -> None:
        for file, state in self.states.items():
            if not file.is_file() or file_state(file) != state:
                raise UserError(f"{file} has changed while this job read it; {_HINT}")


@contextmanager
def watched(listing: Callable[[], list[Path]], at_launch: dict[str, str]) -> Iterator[FileWatch]:
    """Raise if a job's files differ from their hashes at the launch, now or before any later write."""
    watch = FileWatch({file: file_state(file) for file in listing() if file.is_file()})
    check_unchanged(hashes_of(watch.states), at_launch)
    CHECKS_BEFORE_WRITING.append(lambda: check_unchanged(dict.fromkeys(map(str, listing())), dict.fromkeys(at_launch)))
    watch.start()
    try:
        yield watch
    finally:
        CHECKS_BEFORE_WRITING.clear()


def check_unchanged(now: Mapping[str, object], before: Mapping[str, object]) -> None:
    if changed := sorted(file for file, _ in now.items() ^ before.items()):
        raise UserError(f"{changed[0]} has changed since this run started; {_HINT}")


def _entries(study: Study) -> list[Entry]:
    return [*study.variants, *study.attacks, *study.judges]
