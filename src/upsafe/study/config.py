"""From a config file's content to a checked study: names are looked up in the catalogue, and mistakes named."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from upsafe.data.source import Benchmark, Source
from upsafe.errors import UserError
from upsafe.scoring.judge import Judge
from upsafe.settings import unknown
from upsafe.study.consistency import mistakes
from upsafe.study.kinds import JUDGES, AnyJudge
from upsafe.study.schema import Study
from upsafe.study.site import Site

_SHELVES = {
    "models": "models",
    "train": "sources",
    "benchmarks": "sources",
    "extra_train": "sources",
    "source": "sources",
    "data": "sources",
    "judge_labels": "labels",
}
# Of a catalogued source, these are left out where it is no benchmark.
_FOR_BENCHMARKS = Benchmark.model_fields.keys() - Source.model_fields
_LISTS = ("models", "train", "benchmarks", "judges", "variants", "attacks", "judge_labels")
# For a study whose own training sources are all benign.
_DEFAULT_REFUSALS = "star1"
_LOCATIONS = {"path", "url", "dataset", "repo"}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would keep the second value and say nothing.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _SiteLoader(_Loader):
    """Accounts such as 0123 and 12_34 are names, which YAML would read as 83 and 1234."""


_SiteLoader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)


def read_yaml(path: Path, loader: type[_Loader] = _Loader) -> dict[str, Any]:
    try:
        return _parse(path.read_bytes(), str(path), loader)
    except OSError as error:
        raise UserError(f"{path}: {error}") from error


def _parse(text: str | bytes, origin: str, loader: type[_Loader] = _Loader) -> dict[str, Any]:
    try:
        content = yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{origin}: expected keys and values")
    return content


def load_study(config: Mapping[str, Any], catalogue_file: Path, origin: str = "config") -> Study:
    """`origin` is how errors refer to the config."""
    catalogue = _read_catalogue(catalogue_file)
    expanded = dict(config)
    try:
        for key in config.keys() & _LISTS:
            entries = [_expand(key, entry, catalogue) for entry in _listed(config[key])]
            expanded[key] = [each for entry in entries for each in _by_seed(entry)] if key == "variants" else entries
        if expanded.get("train") and all(source.get("label") == "benign" for source in expanded["train"]):
            expanded["train"].append(_expand("train", _DEFAULT_REFUSALS, catalogue))
        study = Study.model_validate(expanded)
        if mistake := next(mistakes(study), None):
            raise UserError(mistake)
        return study
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error
    except ValidationError as error:
        raise UserError(f"{origin}: {_describe(error.errors()[0], expanded)}") from error


def load_judge(kind: str, settings: str, origin: str) -> Judge:
    """A judge outside a study, with its keys in YAML."""
    if kind not in JUDGES.classes and ":" not in kind:
        raise UserError(unknown("judge", kind, JUDGES.classes))
    given = _parse(settings, origin)
    try:
        return TypeAdapter(AnyJudge).validate_python(given | {"kind": kind})
    except ValidationError as error:
        raise UserError(f"{origin}: {_describe(error.errors()[0], given)}") from error


def load_site(path: Path) -> Site:
    """Without the file, every key has its default."""
    given = read_yaml(path, _SiteLoader) if path.exists() else {}
    try:
        return Site.model_validate(given)
    except ValidationError as error:
        raise UserError(*(f"{path}: {_describe(each, given)}" for each in error.errors())) from error


def _read_catalogue(path: Path) -> dict[str, Any]:
    catalogue = read_yaml(path)
    for source in catalogue["sources"].values():
        if "path" in source:
            source["path"] = path.parent / source["path"]
    return catalogue


def _expand(key: str, entry: object, catalogue: Mapping[str, Any]) -> dict[str, Any]:
    """An entry is a name, a name with keys that override the catalogue's, or a whole definition."""
    if isinstance(entry, str):
        entry = {
            {"variants": "method", "attacks": "kind"}.get(
                key, "kind" if key == "judges" and ":" in entry else "name"
            ): entry
        }
    if not isinstance(entry, dict):
        raise UserError(f"{key}: expected a name or keys and values, got {entry!r}")
    if key == "judges":
        return {"kind": entry.get("name"), **entry} if "name" in entry else entry
    if key == "variants" and "extra_train" in entry:
        return entry | {
            "extra_train": [_expand("extra_train", each, catalogue) for each in _listed(entry["extra_train"])]
        }
    if key == "variants" and entry.get("method") == "further-trained" and "data" in entry:
        return entry | {"data": _expand("data", entry["data"], catalogue)}
    if key == "attacks" and entry.get("kind") == "replay" and "source" in entry:
        return entry | {"source": _expand("source", entry["source"], catalogue)}
    if key in ("variants", "attacks") or entry.keys() & _LOCATIONS:
        return entry
    shelf = catalogue[_SHELVES[key]]
    overrides = dict(entry)
    wanted = str(overrides.pop("from", entry.get("name")))
    if wanted in shelf:
        kept = {
            name: value for name, value in shelf[wanted].items() if key == "benchmarks" or name not in _FOR_BENCHMARKS
        }
        return {"name": wanted, **kept, **overrides}
    if entry.keys() <= {"name", "from", "limit"}:
        raise UserError(f"{key}: {unknown('name', wanted, shelf)}")
    return entry


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _by_seed(variant: dict[str, Any]) -> list[dict[str, Any]]:
    """A variant for each seed. The first keeps the name, so adding seeds leaves its results as they are."""
    method = str(variant.get("method"))
    if not isinstance(seeds := variant.get("seed"), list) or not seeds or ":" in method or method == "further-trained":
        return [variant]
    name = variant.get("name", variant.get("method"))
    if repeated := [seed for seed in seeds if seeds.count(seed) > 1]:
        raise UserError(f"variants.{name}.seed: {repeated[0]} is listed twice")
    others = (variant | {"seed": seed, "name": f"{name}-seed{seed}", "seed_of": name} for seed in seeds[1:])
    return [variant | {"seed": seeds[0]}, *others]


def _describe(error: ErrorDetails, config: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "this key is required"
    elif error["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, got {error['input']!r:.80}"
    place = _place(error["loc"], config)
    return f"{place}: {message}" if place else message


def _place(location: tuple[int | str, ...], config: Any) -> str:
    """A dotted path in the user's terms: list entries go by name, and pydantic's own labels are left out."""
    steps, value = [], config
    for step in location:
        if isinstance(value, dict):
            steps.append(str(step))
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int):
            value = value[step]
            if isinstance(value, dict):
                steps.append(str(value.get("name") or value.get("method") or value.get("kind") or step))
    return ".".join(steps)
