"""Reading YAML safely, and describing a mistake in it by the user's own keys and names."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import ErrorDetails

from upsafe.errors import UserError, exit_on_user_error, without_secrets

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 50, 10**6
_MAY_BE_SECRET = {"url", "key_variable", "variables"}
# The values of these keys stay text. They are compared with a file's cells, where 007 is not 7 and `no` is not false.
_AS_TYPED = ("where", "columns", "matching")


class Loader(yaml.SafeLoader):
    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        # Each finished node's depth and number of values, with its aliases expanded.
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, self._depth = self.peek_event().start_mark, self._depth + 1
        node = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and node not in self._sizes:
            # An alias inside its own anchor has no size yet.
            inner = (
                [self._sizes.get(each, (MAX_DEPTH, 0)) for each in _children(node)]
                if node.end_mark
                else [(MAX_DEPTH, 0)]
            )
            self._sizes[node] = 1 + max((depth for depth, _ in inner), default=0), 1 + sum(size for _, size in inner)
        if node is None or self._sizes[node][0] > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} levels deep", problem_mark=mark)
        if self._sizes[node][1] > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"its aliases come to more than {MAX_VALUES} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would keep the second value and say nothing.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        # Merging changes the node, and an alias may refer to it again, so work on a copy.
        flat = yaml.MappingNode(node.tag, list(node.value), node.start_mark)
        self.flatten_mapping(flat)
        flat.value = [(key, _as_typed(value) if key.value in _AS_TYPED else value) for key, value in flat.value]
        return super().construct_mapping(flat, deep)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _as_typed(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.MappingNode):
        return yaml.MappingNode(node.tag, [tuple(map(_as_typed, pair)) for pair in node.value], node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_as_typed, node.value)), node.start_mark)
    is_no_value = node.tag.endswith((":null", ":merge"))
    return node if is_no_value else yaml.ScalarNode("tag:yaml.org,2002:str", node.value, node.start_mark)


def check_config_files(arguments: Sequence[str]) -> None:
    """Read each `--configfile` before Snakemake does. It has no size limits, and its errors can quote secrets."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", default=[])
    with exit_on_user_error():
        for file in parser.parse_known_args(arguments)[0].configfile:
            read_yaml(Path(file))


def read_yaml(path: Path, loader: type[Loader] = Loader) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MAX_BYTES + 1), str(path), loader)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error


def parse_yaml(text: str | bytes, origin: str, loader: type[Loader] = Loader) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise UserError(f"{origin}: holds more than {MAX_BYTES >> 20} MiB; put data in files of its own")
    try:
        content = yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        # Without the line itself, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {', '.join(filter(None, (error.context, error.problem)))}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{origin}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{origin}: expected keys and values")
    return content


def describe(error: ErrorDetails, config: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "this key is required"
    elif _MAY_BE_SECRET.intersection(error["loc"]):
        message = message[0].lower() + message[1:]
    elif error["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, got {without_secrets(repr(error['input'])):.80}"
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
