"""The commands that write a changed copy of a bundle: `calibrate` and `rebase`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.backends.backend import Decoding
from upsafe.cli.options import (
    Base,
    BatchSize,
    Columns,
    Device,
    Dtype,
    MoreTau,
    read_quietly,
    taus_given,
)
from upsafe.dials.job import Traffic
from upsafe.errors import UserError
from upsafe.progress import say

if TYPE_CHECKING:
    from upsafe.dials.dial import Dial
    from upsafe.model.bundle import Bundle

_DEFAULTS = Decoding()
_DEFAULT_TAU = 0.1

ServedTau = Annotated[list[float] | None, typer.Option(help="A τ that the bundle must serve. [default: 0.1]")]
_WITH_THE_WATCH = "Matters only with the watch on. [default: the bundle's]"
Temperature = Annotated[float | None, typer.Option(min=0, max=100, help=_WITH_THE_WATCH)]
TopP = Annotated[float | None, typer.Option(min=1e-6, max=1, help=_WITH_THE_WATCH)]
Length = Annotated[int | None, typer.Option(min=1, help=_WITH_THE_WATCH)]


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
    """Fit a calibrated bundle's thresholds to your own benign prompts, or to a server's log, without training.

    Writes a new bundle, and prints its folder. With the watch on, give the sampling that the traffic will use.
    """
    taus, out = _served_taus(tau, more_tau), _new_folder(out, bundle, "calibrated")

    from upsafe.data.records import ANY_LABELS
    from upsafe.serving.traffic_log import is_traffic_log

    sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
    reading = None if is_traffic_log(file) else read_quietly(file, column, needs=(ANY_LABELS,))
    traffic = Traffic(file, reading, taus, sampling, batch_size)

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
