"""The steps of a build. Each has a process of its own, since Triton picks its interpreter and its driver once."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from typing import Any

from upsafe.errors import UserError, exit_on_user_error
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles

# A function of this package as MODULE.NAME, and its arguments by name.
Call = tuple[str, Mapping[str, Any]]
_CLASSES: dict[str, Callable[..., object]] = {"shape": ExpertShape, "tiles": Tiles}


def in_a_process(calls: Sequence[Call], **variables: str) -> list[Any]:
    """Each call's result, as JSON gives it back."""
    if not calls:
        return []
    command, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"TRITON_INTERPRET": "0"} | variables
    run = subprocess.run(
        command, input=json.dumps(calls, default=asdict), env=environment, stdout=subprocess.PIPE, text=True
    )
    if run.returncode:
        raise UserError(f"building the kernels failed with status {run.returncode}; the cause is above")
    # vLLM logs to standard output.
    results: list[Any] = json.loads(run.stdout.splitlines()[-1])
    return results


def _result(function: str, arguments: Mapping[str, Any]) -> Any:
    module, name = function.split(".")
    typed = {key: _CLASSES[key](**value) if key in _CLASSES else value for key, value in arguments.items()}
    return getattr(import_module(f"upsafe.kernels.{module}"), name)(**typed)


if __name__ == "__main__":
    with exit_on_user_error():
        print(json.dumps([_result(*call) for call in json.load(sys.stdin)], default=asdict))
