"""Where a study's results came from: config, data, models, code and seeds."""

import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import upsafe
from upsafe.data.source import Source
from upsafe.files import read_json
from upsafe.hashing import digest, file_sha256
from upsafe.settings import Settings, replaced
from upsafe.study.launch import Launch
from upsafe.study.paths import Paths
from upsafe.study.plan import answer_settings
from upsafe.study.schema import ROLES, Study
from upsafe.tables import EXAMPLES, GENERATIONS

FORMAT = 1
_LIBRARY = Path(upsafe.__file__).resolve().parent
_PACKAGES = ("torch", "triton", "transformers", "tokenizers", "numpy", "pandas", "pyarrow", "scipy", "statsmodels")


def build_manifest(launch: Launch, paths: Paths) -> dict[str, Any]:
    study, examples = launch.study, EXAMPLES.read(paths.examples())
    return {
        "format_version": FORMAT,
        "study": study.name,
        "config": _config(study),
        "data": [
            {"role": role, "name": source.name, "location": _location(source), "credit": source.credit}
            | read_json(paths.source_summary(role, source.name))
            for role in ROLES
            for source in study.sources(role)
        ],
        "splits": {part: rows.label.value_counts().to_dict() for part, rows in examples.groupby("split")},
        "variants": {variant.name: answer_settings(variant) for variant in study.variants},
        "models": {model.name: _model(study, paths, model.name) for model in study.models},
        "kernel": read_json(paths.kernel()),
        "code": {"version": upsafe.__version__, "digest": _library_digest(), "commit": _commit()},
        "packages": {
            "python": platform.python_version(),
            "snakemake": launch.snakemake_version,
            **{name: version(name) for name in _PACKAGES},
        },
        "seeds": {
            "sampling": study.seed,
            "scan": study.scan.seed,
            "training": {learner.name: learner.seed for learner in study.learners},
        },
    }


def _config(study: Study) -> dict[str, Any]:
    """Every setting, defaults included. A manifest is for sharing, so a URL loses any password or token."""

    def for_sharing(entry: Settings) -> Settings:
        if not isinstance(entry, Source) or entry.dataset:
            return entry
        return entry.model_copy(update={"url": _location(entry)} if entry.url else {"path": Path(_location(entry))})

    return dict(replaced(study, for_sharing).model_dump(mode="json"))


def _location(source: Source) -> str:
    if source.path and source.path.is_relative_to(Path.cwd()):
        return str(source.path.relative_to(Path.cwd()))
    return source.location


def _model(study: Study, paths: Paths, name: str) -> dict[str, Any]:
    generated_with = {
        condition.name: sorted(set(GENERATIONS.read(paths.generations(name, condition.name)).runtime))
        for condition in study.conditions
    }
    bundles = {dial.name: read_json(paths.description(name, dial.name)) for dial in study.dials}
    return {**read_json(paths.identity(name)), "bundles": bundles, "generated_with": generated_with}


def _library_digest() -> str:
    return digest({path.relative_to(_LIBRARY).as_posix(): file_sha256(path) for path in _LIBRARY.rglob("*.py")})


def _commit() -> str | None:
    """None unless the library runs from its own checkout: a virtual environment may lie in someone else's."""
    checkout = _LIBRARY.parents[1]
    if _LIBRARY.parent.name != "src" or not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
