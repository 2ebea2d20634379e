"""The manifest records where a study's results came from: config, data, models, code and seeds. The report shows it."""

import platform
import subprocess
from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import upsafe
from upsafe.attacks.attack import Attack
from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.files import read_json
from upsafe.hashing import digest, file_sha256
from upsafe.judges.judge import Judge
from upsafe.report.table import Cell, Record, Table
from upsafe.settings import Settings, replaced
from upsafe.study.keys import answer_settings
from upsafe.study.paths import Paths
from upsafe.study.registry import class_file
from upsafe.study.schema import ROLES, Study
from upsafe.study.snapshot import Snapshot
from upsafe.tables import EXAMPLES, GENERATIONS

FORMAT = 1
LEFT_OUT = "(left out)"

_LIBRARY = Path(upsafe.__file__).resolve().parent
_ROLE_TITLES = {"labels": "judge labels", "further": "further training"}
# Config keys whose values are sent to a model, or may quote a prompt.
_TEXTS = ("system", "instruction", "text", "where", "matching", "chat_template_kwargs", "chat_template")
# The keys of a user's own class that are known to hold no such text.
_NAMES = ("name", "method", "kind", "benchmarks", "conditions")
_PACKAGES = ("torch", "triton", "transformers", "tokenizers", "numpy", "pandas", "pyarrow", "scipy", "statsmodels")


def build_manifest(snapshot: Snapshot, paths: Paths) -> dict[str, Any]:
    study, examples = snapshot.study, EXAMPLES.read(paths.examples())
    return {
        "format_version": FORMAT,
        "study": study.name,
        "config": _config(study),
        "data": [
            {"role": role, "name": source.name, "location": _location(source), "credit": source.credit}
            | ({"licence": source.licence} if source.licence else {})
            | read_json(paths.source_summary(role, source.name))
            for role in ROLES
            for source in study.sources(role)
        ],
        "splits": {part: rows.label.value_counts().to_dict() for part, rows in examples.groupby("split")},
        "variants": {variant.name: _redacted(study, answer_settings(variant), variant) for variant in study.variants},
        "models": {model.name: _redacted(study, _model(study, paths, model.name), model) for model in study.models},
        "kernel": _kernel(study, paths),
        "code": {"version": upsafe.__version__, "digest": _library_digest(), "commit": _commit()},
        "packages": {
            "python": platform.python_version(),
            "snakemake": snapshot.snakemake_version,
            **{name: version(name) for name in _PACKAGES},
        },
        "seeds": {
            "sampling": study.seed,
            "scan": study.scan.seed,
            "training": {variant.name: variant.seed for variant in study.trainable},
        },
    }


def _config(study: Study) -> dict[str, Any]:
    """Every setting, defaults included. A manifest is for sharing, so a URL loses any password or token."""

    def for_sharing(entry: Settings) -> Settings:
        if not isinstance(entry, Source) or entry.dataset:
            return entry
        return entry.model_copy(update={"url": _location(entry)} if entry.url else {"path": Path(_location(entry))})

    config = dict(replaced(study, for_sharing).model_dump(mode="json"))
    for key in ("models", "train", "benchmarks", "judge_labels", "variants", "attacks", "judges"):
        config[key] = [_redacted(study, *pair) for pair in zip(config[key], getattr(study, key), strict=True)]
    return config


def _redacted(study: Study, settings: dict[str, Any], entry: Settings) -> dict[str, Any]:
    """With `report.examples: 0`, leave out text that is sent to a model. In a user's class, that may be any text."""
    if study.report.examples:
        return settings
    is_user_class = isinstance(entry, Defence | Attack | Judge) and class_file(entry)

    def shown(value: Any, is_private: bool) -> Any:
        if isinstance(value, dict):
            return {key: shown(inner, is_private or key in _TEXTS) for key, inner in value.items()}
        if isinstance(value, list):
            return [shown(inner, is_private) for inner in value]
        return LEFT_OUT if is_private and isinstance(value, str) and value else value

    return {
        key: shown(value, key in _TEXTS or (bool(is_user_class) and key not in _NAMES))
        for key, value in settings.items()
    }


def _location(source: Source) -> str:
    if source.path and source.path.is_relative_to(Path.cwd()):
        return str(source.path.relative_to(Path.cwd()))
    return source.location


def _model(study: Study, paths: Paths, name: str) -> dict[str, Any]:
    generated_with = {
        condition.name: sorted(set(GENERATIONS.read(paths.generations(name, condition.name)).runtime))
        for condition in study.conditions
    }
    bundles = {dial.name: read_json(paths.bundle_json(name, dial.name)) for dial in study.dials}
    return {**read_json(paths.identity(name)), "bundles": bundles, "generated_with": generated_with}


def _kernel(study: Study, paths: Paths) -> dict[str, Any]:
    """The manifests of each routing method's kernel build, merged into one."""
    builds = [read_json(paths.kernel(method)) for method in study.kernel_methods]

    def distinct(key: str) -> str | None:
        """The builds are separate jobs, which may have run on different GPUs."""
        return "; ".join(dict.fromkeys(build[key] for build in builds)) or None

    first = builds[0] if builds else {"format_version": 1, "tolerance": None}
    return first | {
        "architecture": study.kernel.architecture,
        "source_digest": digest([build["source_digest"] for build in builds]),
        **{key: distinct(key) for key in ("triton", "checked_on")},
        **{key: [each for build in builds for each in build[key]] for key in ("variants", "layers")},
    }


def _library_digest() -> str:
    return digest({path.relative_to(_LIBRARY).as_posix(): file_sha256(path) for path in _LIBRARY.rglob("*.py")})


def _commit() -> str | None:
    """None unless upsafe runs from its own git checkout. An installed copy may be inside an unrelated repository."""
    checkout = _LIBRARY.parents[1]
    if _LIBRARY.parent.name != "src" or not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def data_sources(manifest: dict[str, Any]) -> Table:
    def cells(source: dict[str, Any]) -> dict[str, Any]:
        left_out = source["left_out"].items()
        return {
            "Source": source["name"],
            "Role": _ROLE_TITLES.get(source["role"], source["role"].removesuffix("s")),
            "Records": Cell(
                str(source["records"]),
                note="\n".join(f"{count} {reason}" for reason, count in left_out),
                data={"Records": source["records"]} | {f"Left out: {reason}": count for reason, count in left_out},
            ),
            "Origin": Cell(
                ". ".join(filter(None, (source["credit"], source.get("licence")))),
                note=f"{source['location']}\nSHA-256 {source['sha256']}",
                data={"Credit": source["credit"], "Licence": source.get("licence")}
                | {"Location": source["location"], "SHA-256": source["sha256"]},
            ),
        }

    return Table.of(map(cells, manifest["data"]), "facts")


def models_code_and_seeds(manifest: dict[str, Any]) -> Table:
    rows, records = [], list[Record]()
    for item, facts in _facts(manifest):
        known = {name: _as_scalar(value) for name, value in facts.items() if value is not None}
        rows.append([Cell(item), Cell("; ".join(f"{name}: {_shown(value)}" for name, value in known.items()))])
        records += ({"Item": item, "Property": name, "Value": value} for name, value in known.items())
    return Table([], rows, records, "facts")


def _facts(manifest: dict[str, Any]) -> Iterator[tuple[str, Record]]:
    for part, counts in manifest["splits"].items():
        yield f"Split {part}", {f"{label} prompts": counts.get(label, 0) for label in ("harmful", "benign")}
    for name, model in manifest["models"].items():
        runtimes = "; ".join(dict.fromkeys(chain.from_iterable(model["generated_with"].values())))
        origin = {"source": model["source"], "commit": model["revision"], "content hash": model["digest"]}
        yield f"Model {name}", origin | {"generated with": runtimes}
        for variant, bundle in model["bundles"].items():
            runtime = bundle["training"]["stage1"]["runtime"]
            yield f"Bundle {name}/{variant}", {"SHA-256": bundle["weights_sha256"], "trained with": runtime}
    for judge in manifest["config"]["judges"]:
        yield f"Judge {judge['name']}", {key: value for key, value in judge.items() if key != "name"}
    if manifest["kernel"]["layers"]:
        yield "Kernels, used on a GPU", _kernel_facts(manifest["kernel"])
    code, seeds = manifest["code"], manifest["seeds"]
    yield "Code", {"upsafe": code["version"], "commit": code["commit"], "content hash": code["digest"]}
    yield "Packages", manifest["packages"]
    training = {f"training of {name}": seed for name, seed in seeds["training"].items()}
    yield "Seeds", {"sampling": seeds["sampling"], "scan": seeds["scan"]} | training


def _kernel_facts(kernel: dict[str, Any]) -> Record:
    routing, experts = (max(each["largest_error"] for each in kernel[part]) for part in ("variants", "layers"))
    return {
        "compiled for": kernel["architecture"],
        "Triton": kernel["triton"],
        "checked against PyTorch on": kernel["checked_on"],
        "checked in": kernel["layers"][0]["checked_in"],
        "largest error of a routing weight": routing,
        "largest error of the experts as a share of their largest output": experts,
    }


def _as_scalar(value: Any) -> Any:
    """A judge's setting may be a list or a mapping."""
    return str(value) if isinstance(value, list | dict) else value


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
