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
from upsafe.study.needs import JUDGING_RULES
from upsafe.study.paths import RESULTS
from upsafe.study.registry import class_file
from upsafe.study.schema import ROLES, Study, named

Entry = Defence | Attack | Judge
_HINT = "let it be, and run again; finished work is kept"


def files_in(entry: Entry, listed: Iterable[Path] | None = None) -> list[Path]:
    """Its `local_files`, where a folder stands for all that it holds."""
    paths = [Path(each) for each in (entry.local_files() if listed is None else listed)]
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"{entry.name}: its local file {missing[0]} is missing")
    return [file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]


def _in_folder(folder: Path) -> Iterator[Path]:
    """Without what Python, an editor or the study itself writes there."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__pycache__")) and path.resolve() != RESULTS.resolve():
            yield from _in_folder(path) if path.is_dir() else [path]


def all_local_files(study: Study) -> list[Path]:
    sources = [source.path for role in ROLES for source in study.sources(role) if source.path]
    models = [file for model in study.models for file in _of_model(model)]
    return [*sources, *models, *_of_entries(_entries(study))]


def files_of_job(study: Study, rule: str, *wildcards: str) -> list[Path]:
    if rule == "hash_source":
        source = named(study.sources(wildcards[0]), wildcards[1])
        return [source.path] if source.path else []
    if rule == "attack_rows":
        return _of_entries([named(study.attacks, wildcards[0])])
    if rule in JUDGING_RULES:
        return _of_entries([named(study.judges, wildcards[-1])])
    if rule in ("statistics", "report", "export_bundles"):
        return [*filter(None, map(class_file, _entries(study))), *_of_entries(study.existing_bundles)]
    if rule in ("select_rows", "check_answers") or not wildcards:
        return []
    model, names = named(study.models, wildcards[0]), {each.partition("@")[0] for each in wildcards[1:2]}
    names |= {each.onto for each in study.rebased if each.name in names}
    variants = [each for each in study.variants if each.name in names or rule == "measure_cost"]
    return [*_of_model(model), *_of_entries(variants)]


def hashes_of(files: Iterable[Path]) -> dict[str, str]:
    return {str(file): remembered_sha256(file) for file in files if file.is_file()}


def files_at_launch(study: Study, jobs: Iterable[str], planned: dict[str, str]) -> dict[str, dict[str, str]]:
    """Each job's files with their hashes, which are those that its fingerprint was made from."""
    _check_same(hashes_of(all_local_files(study)), planned)
    return {job: {str(file): planned[str(file)] for file in files_of_job(study, *job.split("/"))} for job in jobs}


@dataclass(frozen=True)
class FileWatch:
    """While it is on, nothing is written once one of the files has been, even if that edit was undone."""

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
    """Raises unless a job's files are as they were at the launch, and stay so."""
    watch = FileWatch({file: file_state(file) for file in listing() if file.is_file()})
    _check_same(hashes_of(watch.states), at_launch)
    CHECKS_BEFORE_WRITING.append(lambda: _check_same(dict.fromkeys(map(str, listing())), dict.fromkeys(at_launch)))
    watch.start()
    try:
        yield watch
    finally:
        CHECKS_BEFORE_WRITING.clear()


def _check_same(now: Mapping[str, object], before: Mapping[str, object]) -> None:
    if changed := sorted(file for file, _ in now.items() ^ before.items()):
        raise UserError(f"{changed[0]} has changed since this run started; {_HINT}")


def _entries(study: Study) -> list[Entry]:
    return [*study.variants, *study.attacks, *study.judges]


def _of_model(model: Model) -> list[Path]:
    return [*(model_files(model.path) if model.path else ()), *(files_in(model.adapter) if model.adapter else ())]


def _of_entries(entries: Iterable[Entry]) -> list[Path]:
    return [file for entry in entries for file in (*files_in(entry), class_file(entry)) if file]
