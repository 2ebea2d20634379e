"""upsafe's Python API. Every other module is private."""

from os import PathLike
from pathlib import Path
from typing import Any

from upsafe.errors import UserError
from upsafe.model.bundle import Bundle
from upsafe.plugin.serving import Serving

__all__ = ["UserError", "vllm_arguments"]


def vllm_arguments(bundle: str | PathLike[str], base: str | PathLike[str] | None = None) -> dict[str, Any]:
    """The arguments with which `vllm.LLM` runs a bundle. Each request then needs `extra_args={"tau": …}`.

    `base` is a folder with a copy of the base model. Raises `UserError` for a bundle, base or vLLM that does not fit.
    """
    opened = Bundle.open(Path(bundle))
    return Serving.of_bundle(opened).engine_arguments(opened.base_folder(Path(base) if base else None))
