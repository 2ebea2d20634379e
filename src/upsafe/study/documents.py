"""Reading YAML, and naming a mistake in it in the user's terms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import ErrorDetails

from upsafe.errors import UserError


class Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would keep the second value and say nothing.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, loader: type[Loader] = Loader) -> dict[str, Any]:
    try:
        return parse_yaml(path.read_bytes(), str(path), loader)
    except OSError as error:
        raise UserError(f"{path}: {error}") from error


def parse_yaml(text: str | bytes, origin: str, loader: type[Loader] = Loader) -> dict[str, Any]:
    try:
        content = yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{origin}: expected keys and values")
    return content


def describe(error: ErrorDetails, config: Mapping[str, Any]) -> str:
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
