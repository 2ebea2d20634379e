"""Printing results on standard output."""

import json
from collections.abc import Mapping


def print_json(value: Mapping[str, object]) -> None:
    # ASCII only: a model's or a file's text can then neither steer a terminal nor break a line.
    print(json.dumps(value, allow_nan=False), flush=True)


def print_result(result: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    width = max(map(len, result))
    for name, value in result.items():
        text = f"{value:.4g}" if isinstance(value, float) else "undefined" if value is None else value
        print(f"{name:<{width}}  {text}")
