"""upsafe's Python API. Every other module is private.

Of `Defence`, `Attack` and `Judge`, only the members that docs/extending.md lists are public.
"""

from os import PathLike
from pathlib import Path
from typing import Any

from upsafe.attacks.attack import Attack, Rewrite
from upsafe.backends.backend import Backend, Request, Response
from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.scoring.judge import Exchange, Judge, Verdict

__all__ = [
    "Attack",
    "Backend",
    "Defence",
    "Exchange",
    "Judge",
    "Request",
    "Response",
    "Rewrite",
    "UserError",
    "Verdict",
    "vllm_arguments",
]


def vllm_arguments(bundle: str | PathLike[str], base: str | PathLike[str] | None = None) -> dict[str, Any]:
    """The arguments with which `vllm.LLM` runs a bundle. Each request then needs `extra_args={"tau": …}`.

    `base` is a folder with a copy of the base model. Raises `UserError` for a bundle, base or vLLM that does not fit.
    """
    # Not at the top: a config that names a user's class imports this module, and a dry run must not wait for torch.
    from upsafe.model.bundle import Bundle
    from upsafe.plugin.serving import Serving

    opened = Bundle.open(Path(bundle))
    return Serving.of_bundle(opened).engine_arguments(opened.base_folder(Path(base) if base else None))
