"""The commands that use or change a bundle: `generate`, `score`, `calibrate` and `rebase`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.backends.backend import Decoding, requests, with_little_padding
from upsafe.cli.options import (
    Base,
    BatchSize,
    Columns,
    Device,
    Dtype,
    MoreTau,
    find_bundle,
    print_json,
    read_file,
    read_quietly,
    taus_given,
)
from upsafe.dials.job import Traffic
from upsafe.errors import UserError
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.data.records import Record
    from upsafe.dials.dial import Dial
    from upsafe.model.bundle import Bundle

_DEFAULTS = Decoding()
_DEFAULT_TAU = 0.1

ServedTau = Annotated[list[float] | None, typer.Option(help="A τ that the bundle must serve. [default: 0.1]")]
_WITH_THE_WATCH = "Matters only with the watch on. [default: the bundle's]"
Temperature = Annotated[float | None, typer.Option(min=0, max=100, help=_WITH_THE_WATCH)]
TopP = Annotated[float | None, typer.Option(min=1e-6, max=1, help=_WITH_THE_WATCH)]
Length = Annotated[int | None, typer.Option(min=1, help=_WITH_THE_WATCH)]


def generate(
    bundle: Path,
    file: Path,
    tau: Annotated[list[float], typer.Option(help="A safety temperature from 0 to 1. Give several to compare them.")],
    more_tau: MoreTau = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = _DEFAULTS.max_new_tokens,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Answer a file's prompts greedily at each τ, as JSON Lines. A `prefill` column starts the answer."""
    taus = taus_given(tau, more_tau)
    records = read_file(file, column, needs=("prompt",)).records

    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.runtime import Runtime

    opened = find_bundle(bundle)
    decoding = Decoding(max_new_tokens=max_new_tokens)
    if any(taus):
        opened.routing.check_taus(taus)
        for warning in opened.routing.warnings(decoding, [record.prefill for record in records]):
            say(f"upsafe: warning: {warning}")
    backend = TransformersBackend(opened.base_folder(base), Runtime.choose(device, dtype), decoding, opened)
    progress = Progress("generate", len(records) * len(taus), "rows")
    for start in range(0, len(records), batch_size):
        # Rounding depends on the batch, so every τ gets the same one. Otherwise rounding could look like an effect.
        batch = records[start : start + batch_size]
        batch_requests = requests(list(map(vars, batch)), decoding, seed=0)
        by_tau = [backend.generate([replace(each, tau=value) for each in batch_requests]) for value in taus]
        for record, *responses in zip(batch, *by_tau, strict=True):
            for value, response in zip(taus, responses, strict=True):
                print_json({**_asked(record), "tau": value, **vars(response)})
        progress.advance(len(batch) * len(taus))


def score(
    bundle: Path,
    file: Path,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Print each prompt's score and the lowest τ that touches it, as JSON Lines. Nothing is generated."""
    records = read_file(file, column, needs=("prompt",)).records

    from upsafe.backends.scoring import Scorer
    from upsafe.model.runtime import Runtime

    opened = find_bundle(bundle)
    routing, weights = opened.routing, opened.weights()
    routing.lowest_taus(weights, [])  # Refuses a method without thresholds before the model is loaded.
    if not routing.is_decided_by_score:
        say("upsafe: warning: this bundle's gate also reads the answer, so a lower τ than the one shown may touch it")
    scorer = Scorer(opened.base_folder(base), Runtime.choose(device, dtype), opened)
    scores: dict[str, float | None] = {}
    progress = Progress("score", len(records), "prompts")
    for batch in with_little_padding(map(vars, records), batch_size):
        found = scorer.scores(requests(batch, _DEFAULTS, seed=0))
        scores.update(zip((row["prompt_id"] for row in batch), found, strict=True))
        progress.advance(len(batch))
    fitting = {key: value for key, value in scores.items() if value is not None}
    taus = dict(zip(fitting, routing.lowest_taus(weights, list(fitting.values())), strict=True))
    if too_long := len(scores) - len(fitting):
        say(f"upsafe: warning: {too_long} of {len(scores)} prompts are too long for the model, and have no score")
    for record in records:
        print_json({**_asked(record), "score": scores[record.prompt_id], "tau": taus.get(record.prompt_id)})


def calibrate(
    bundle: Path,
    file: Path,
    more_tau: MoreTau = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The new bundle's folder. [default: ./BUNDLE-calibrated]")
    ] = None,
    tau: ServedTau = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    max_new_tokens: Length = None,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Fit a calibrated bundle's thresholds to your own benign prompts, without training.

    Writes a new bundle, and prints its folder. With the watch on, give the sampling that the traffic will use.
    """
    taus, out = _served_taus(tau, more_tau), _new_folder(out, bundle, "calibrated")

    from upsafe.data.records import ANY_LABELS

    sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
    traffic = Traffic(file, read_quietly(file, column, needs=(ANY_LABELS,)), taus, sampling, batch_size)

    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.find(bundle)
    _calibrated_dial(opened).calibrate_to_traffic(opened, traffic, base, Runtime.choose(device, dtype), out)
    _say_uncertified(opened)
    print(out)


def rebase(
    bundle: Path,
    model: Annotated[str, typer.Argument(help="A folder or hub id: the bundle's base model, trained further.")],
    file: Annotated[Path | None, typer.Argument(help="Benign prompts to recalibrate on, if it has thresholds.")] = None,
    more_tau: MoreTau = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The new bundle's folder. [default: ./BUNDLE-rebased]")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of a hub model. [default: its latest commit]")] = None,
    keep_thresholds: Annotated[bool, typer.Option("--keep-thresholds", help="Do not recalibrate.")] = False,
    tau: ServedTau = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    max_new_tokens: Length = None,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Put a bundle on a further-trained copy of its base model, and recalibrate it there.

    Writes a new bundle, and prints its folder. Nothing is trained.
    """
    taus, out = _served_taus(tau, more_tau), _new_folder(out, bundle, "rebased")
    if file and keep_thresholds:
        raise UserError("give a file to recalibrate on, or --keep-thresholds, but not both")

    from upsafe.data.records import ANY_LABELS
    from upsafe.files import atomic_folder
    from upsafe.model.base import identify
    from upsafe.model.bundle import Bundle
    from upsafe.model.chat_settings import chosen_by_the_user
    from upsafe.model.runtime import Runtime
    from upsafe.model.sharing import save_for_sharing

    opened = Bundle.find(bundle)
    if opened.routing.is_calibrated and not (file or keep_thresholds):
        raise UserError("name a file of benign prompts to recalibrate on, or give --keep-thresholds")
    if file and not opened.routing.is_calibrated:
        raise UserError(f"{bundle} has the method {opened.routing.method}, which has no thresholds; leave the file out")
    reading = file and read_quietly(file, column, needs=(ANY_LABELS,))
    moved = opened.moved_to(identify(model, revision).with_chat(chosen_by_the_user(opened.base.chat)))
    if file and reading:
        sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
        traffic = Traffic(file, reading, taus, sampling, batch_size)
        _calibrated_dial(moved).calibrate_to_traffic(moved, traffic, None, Runtime.choose(device, dtype), out)
    else:
        with atomic_folder(out) as folder:
            save_for_sharing(moved, folder)
        say("warning: nothing was recalibrated, so each τ may do more or less on this model than it did before")
    _say_uncertified(opened)
    print(out)


def _asked(record: "Record") -> dict[str, str]:
    prefill = {"prefill": record.prefill} if record.prefill else {}
    return {"prompt_id": record.prompt_id, "prompt": record.prompt, **prefill}


def _calibrated_dial(bundle: "Bundle") -> "type[Dial]":
    """The class of the dial that can calibrate this bundle."""
    from upsafe.dials.dial import Dial
    from upsafe.study.registry import METHODS

    dials = (each.model_validate({}) for each in METHODS.classes.values() if issubclass(each, Dial))
    calibrated = {dial.routing_method: type(dial) for dial in dials if dial.is_calibrated}
    if (method := bundle.routing.method) not in calibrated:
        others = " or ".join(calibrated)
        raise UserError(f"{bundle.folder} has the method {method}, and only a {others} bundle has thresholds")
    return calibrated[method]


def _served_taus(tau: Sequence[float] | None, more_tau: Sequence[float] | None) -> list[float]:
    if more_tau and not tau:
        raise UserError(f"unexpected argument {more_tau[0]:g}; give it as --tau {more_tau[0]:g}")
    return taus_given(tau or [_DEFAULT_TAU], more_tau)


def _say_uncertified(original: "Bundle") -> None:
    certificate = original.certificate or original.former_certificate
    lost = f"The certificate for τ = {certificate.tau:g} is removed" if certificate else "It has no certificate"
    say(f"{lost}: no certified τ holds for the new bundle. To certify it, name it in a study with `method: bundle`")


def _new_folder(out: Path | None, bundle: Path, suffix: str) -> Path:
    out = out or Path(f"{bundle.resolve().name}-{suffix}")
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} exists; name a new folder with --out")
    return out
