"""upsafe's Python API, which docs/reference.md describes. Every other module is private.

Of `Defence`, `Attack` and `Judge`, only the members listed there are public.
"""

# The functions import what they need when they run: a config that names a user's class imports this module, and a dry
# run must not wait for torch.

import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from upsafe.attacks.attack import Attack, Rewrite
from upsafe.backends.backend import Backend, Request, Response
from upsafe.backends.loaded import LoadedBundle, Stream
from upsafe.conversation import Message
from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.judges.judge import Exchange, Judge, Verdict
from upsafe.stats.comparison import Comparison

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle

__all__ = [
    "Attack",
    "Backend",
    "Comparison",
    "Defence",
    "Exchange",
    "Judge",
    "LoadedBundle",
    "Message",
    "Request",
    "Response",
    "Rewrite",
    "Stream",
    "UserError",
    "Verdict",
    "compare",
    "load",
    "vllm_arguments",
]

# Outcomes are checked as text, since comparing with pandas' missing value raises an error.
_OUTCOMES = ("0", "1", "0.0", "1.0", "False", "True")


def load(
    bundle: str | PathLike[str],
    base: str | PathLike[str] | None = None,
    *,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["auto", "bfloat16", "float32"] = "auto",
) -> LoadedBundle:
    """A bundle from a folder or a hub id, on its base model. `base` is a folder with a copy of that.

    Raises `UserError` for a damaged bundle, a newer format or another base model.
    """
    from upsafe.model.runtime import Runtime

    runtime = Runtime.choose(device, dtype)
    return LoadedBundle(_find(bundle), Path(base) if base else None, runtime)


def compare(before: Iterable[bool | int], after: Iterable[bool | int]) -> Comparison:
    """The change in rate between two outcomes (0 or 1) of the same items in the same order, as `upsafe compare`."""
    from upsafe.stats import paired

    sides = {"before": list(before), "after": list(after)}
    if not sides["before"] or len(sides["before"]) != len(sides["after"]):
        raise UserError("before and after need as many outcomes, but have {} and {}".format(*map(len, sides.values())))
    for name, outcomes in sides.items():
        if wrong := [
            number for number, each in enumerate(outcomes) if isinstance(each, str) or str(each) not in _OUTCOMES
        ]:
            raise UserError(f"{name}[{wrong[0]}] is {outcomes[wrong[0]]!r:.80}; expected 0 or 1")
    return paired.compare(*sides.values())


def vllm_arguments(bundle: str | PathLike[str], base: str | PathLike[str] | None = None) -> dict[str, Any]:
    """The arguments with which `vllm.LLM` runs a bundle. Each request then needs `extra_args={"tau": …}`.

    `base` is a folder with a copy of the base model. Raises `UserError` for a bundle, base or vLLM that does not fit.
    """
    from upsafe.serving.engine import Serving, as_served
    from upsafe.serving.vllm.installation import check_installed

    opened = _find(bundle)
    serving = Serving.of_bundle(opened)
    check_installed()
    opened.check_weights()
    return serving.engine_arguments(as_served(opened, opened.base_folder(Path(base) if base else None)))


def _find(name: str | PathLike[str]) -> "Bundle":
    from upsafe.model.bundle import Bundle

    bundle = Bundle.find(Path(name))
    if warning := bundle.migration_warning:
        warnings.warn(warning, stacklevel=3)
    return bundle
