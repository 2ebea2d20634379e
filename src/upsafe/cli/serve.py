"""The `serve` command."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.cli.options import Base, find_bundle
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.serving.vllm.installation import check_installed, other_python
from upsafe.settings import unknown

if TYPE_CHECKING:
    from upsafe.model.bundle import Certificate

_ENTERED = "UPSAFE_IN_VLLM_ENVIRONMENT"


def enter_vllm_environment() -> None:
    """Start this command again in vLLM's environment, unless it already runs there."""
    if not os.environ.get(_ENTERED) and (python := other_python()):
        os.execve(python, [python, "-P", "-m", "upsafe", *sys.argv[1:]], os.environ | {_ENTERED: "1"})
    check_installed()


def serve(
    context: typer.Context,
    bundle: Path,
    tau: Annotated[float | None, typer.Option(help="For a request that names none. [default: the certified τ]")] = None,
    min_tau: Annotated[float | None, typer.Option(help="The lowest τ that a client may use. [default: --tau]")] = None,
    max_tau: Annotated[float, typer.Option(help="The highest.")] = 1.0,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            help="Accept a kind of request that can go round --min-tau: prompt-logprobs, logit-constraints, "
            "completions, prefill, other-xargs, gate or metrics. May be repeated."
        ),
    ] = None,
    base: Base = None,
) -> None:
    """Serve a bundle with vLLM's OpenAI-compatible server, on loopback.

    A request gives its τ as "vllm_xargs": {"tau": 0.2}. Other flags after BUNDLE go to `vllm serve`.
    """
    enter_vllm_environment()

    from upsafe.serving.access import ALLOWANCES
    from upsafe.serving.engine import Serving, as_served, default_decoding
    from upsafe.serving.vllm.server import run_server

    opened = find_bundle(bundle)
    if tau is None:
        # An upgrade ends a certificate, and must not also change which requests are touched.
        certificate = opened.certificate or opened.former_certificate
        usual = certificate.tau if certificate else opened.routing.typical_tau
        tau = min(max(usual, min_tau or 0), max_tau)
    min_tau = tau if min_tau is None else min_tau
    if not 0 <= min_tau <= tau <= max_tau <= 1:
        raise UserError(f"expected 0 ≤ --min-tau ≤ --tau ≤ --max-tau ≤ 1, but got {min_tau:g}, {tau:g} and {max_tau:g}")
    allowed = tuple(name.strip() for names in allow or () for name in names.split(","))
    if wrong := [name for name in allowed if name not in ALLOWANCES]:
        raise UserError(f"--allow: {unknown('kind', wrong[0], ALLOWANCES)}")
    serving = Serving.of_bundle(opened, default_tau=tau, min_tau=min_tau, max_tau=max_tau, allowed=allowed)
    serving.check({})
    opened.check_weights()  # Here a damaged file gives a one-line error. In a vLLM worker it would give a traceback.
    folder = as_served(opened, opened.base_folder(base))
    say(f"upsafe: τ is {tau:g} unless a request asks for another from {min_tau:g} to {max_tau:g}")
    if decoding := default_decoding(opened):
        say(f"upsafe: decoding defaults to {', '.join(f'{name} {value:g}' for name, value in decoding.items())}")
    say(f"upsafe: {_what_is_certified(opened.certificate, tau)}")
    run_server(serving, folder, context.args)


def _what_is_certified(certificate: "Certificate | None", tau: float) -> str:
    if certificate is None:
        return "this bundle has no certificate; a study puts certified ones under export/"
    if tau != certificate.tau:
        return f"warning: τ = {tau:g} is not certified; {certificate.describe()}"
    asked = (
        "with a system prompt, which clients must send" if certificate.uses_system_prompt else "without a system prompt"
    )
    return f"{certificate.describe()}, on prompts {asked}"
