"""The commands that use or change a bundle: `generate`, `calibrate` and `rebase`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from upsafe.backends.backend import Decoding, requests, with_little_padding
from upsafe.cli.options import (
    Base,
    BatchSize,
    Columns,
    Device,
    Dtype,
    MoreTau,
    print_json,
    read_file,
    read_quietly,
    taus_given,
)
from upsafe.dials.safestart.calibration import check_enough_prompts, check_room
from upsafe.errors import UserError
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.data.records import Reading, Record
    from upsafe.dials.safestart.calibration import Calibration
    from upsafe.dials.safestart.thresholds import Calibrator
    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime


_DEFAULTS = Decoding()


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
    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.find(bundle)
    decoding = Decoding(max_new_tokens=max_new_tokens)
    if opened.calibration and any(taus):
        opened.calibration.check_serves(taus)
        for warning in opened.calibration.warnings(decoding, [record.prefill for record in records]):
            say(f"upsafe: warning: {warning}")
    backend = TransformersBackend(opened.base_folder(base), Runtime.choose(device, dtype), decoding, opened)
    progress = Progress("generate", len(records) * len(taus), "rows")
    for start in range(0, len(records), batch_size):
        # The same batch at every τ, or rounding would pass for an effect.
        batch = records[start : start + batch_size]
        asking = requests(list(map(vars, batch)), decoding, seed=0)
        by_tau = [backend.generate([replace(each, tau=value) for each in asking]) for value in taus]
        for record, *responses in zip(batch, *by_tau, strict=True):
            asked = {"prompt_id": record.prompt_id, "prompt": record.prompt}
            asked |= {"prefill": record.prefill} if record.prefill else {}
            for value, response in zip(taus, responses, strict=True):
                print_json({**asked, "tau": value, **vars(response)})
        progress.advance(len(batch) * len(taus))


BATCH_SIZE = Decoding().batch_size

_USUAL_TAU = 0.1

ServedTau = Annotated[list[float] | None, typer.Option(help="A τ that the bundle must serve. [default: 0.1]")]

Temperature = Annotated[float | None, typer.Option(min=0, max=100, help="[default: the bundle's]")]

TopP = Annotated[float | None, typer.Option(min=1e-6, max=1, help="[default: the bundle's]")]

Length = Annotated[int | None, typer.Option(min=1, help="Matters only with the watch on. [default: the bundle's]")]


def served_taus(tau: Sequence[float] | None, more_tau: Sequence[float] | None) -> list[float]:
    if more_tau and not tau:
        raise UserError(f"unexpected argument {more_tau[0]:g}; give it as --tau {more_tau[0]:g}")
    return taus_given(tau or [_USUAL_TAU], more_tau)


def say_uncertified(before: "Bundle") -> None:
    lost = (
        f"The certificate for τ = {before.certificate.tau:g} is removed"
        if before.certificate
        else "It has no certificate"
    )
    say(f"{lost}: no certified τ holds for the new bundle. To certify it, name it in a study with `method: bundle`")


def new_folder(out: Path | None, bundle: Path, suffix: str) -> Path:
    out = out or Path(f"{bundle.resolve().name}-{suffix}")
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} exists; name a new folder with --out")
    return out


@dataclass(frozen=True)
class Traffic:
    """What is None in `sampling` stays as the bundle was calibrated."""

    file: Path
    reading: "Reading"
    taus: list[float]
    sampling: dict[str, float | None]
    batch_size: int

    def calibrate(self, bundle: "Bundle", base: Path | None, runtime: "Runtime", out: Path) -> None:
        from upsafe.backends.transformers import TransformersBackend
        from upsafe.data.identity import split_id
        from upsafe.data.records import describe_counts
        from upsafe.dials.safestart.routing import WindowRule
        from upsafe.dials.safestart.thresholds import Calibrator, describe_touch_rate
        from upsafe.files import atomic_folder
        from upsafe.model.sharing import save_for_sharing

        if not (isinstance(bundle.routing, WindowRule) and (before := bundle.calibration)):
            raise UserError(
                f"{bundle.folder} has the method {bundle.method}, and only a safestart bundle has thresholds"
            )
        reading, window, decoding = self.reading, bundle.routing.window, self._decoding(before)
        if before.watch_share or self.sampling["max_new_tokens"]:
            check_room(window, before.watch_share, decoding.max_new_tokens)
        if (fitted_on := bundle.private_facts().fitted_on) is None:
            say("a shared bundle does not know its training prompts, so none of these is left out as one")
        seen = set(fitted_on or ())
        del reading.left_out["duplicate"]
        reading.keep(lambda record: record.label != "harmful", "labelled harmful")
        reading.keep(lambda record: split_id(record.behaviour_id) not in seen, "that the gate was fitted on")
        self._check_enough()
        calibrator = Calibrator(bundle.gate(runtime.device)[0], window, before.watch_share, decoding, runtime)
        backend = TransformersBackend(bundle.base_folder(base), runtime, calibrator.needed_decoding)
        with atomic_folder(out) as folder:
            peaks = self._peaks(calibrator, backend)
            reading.keep(lambda record: peaks[record.prompt_id]["start"] is not None, "too long for the model")
            self._check_enough()
            answered = [peaks[each.prompt_id] for each in self._requests()]
            thresholds, calibration = calibrator.fit(answered)
            used = {split_id(record.behaviour_id) for record in reading.records}
            save_for_sharing(bundle, folder, (thresholds, calibration), base_folder=base, calibrated_on=used)
        if reading.left_out:
            say(f"left out: {describe_counts(reading.left_out)}")
        for tau in self.taus:
            say(describe_touch_rate(answered, thresholds, tau))

    def _requests(self) -> "list[Record]":
        """τ is a share of requests, so a prompt counts as often as it was asked."""
        return [each for each in self.reading.records for _ in range(1 + self.reading.repeats[each.prompt_id])]

    def _check_enough(self) -> None:
        from upsafe.data.records import describe_counts

        left_out = self.reading.left_out
        holder = f"{self.file}, without {describe_counts(left_out)}," if left_out else str(self.file)
        check_enough_prompts(len(self._requests()), self.taus, holder, "add prompts, or ask for a higher --tau")

    def _peaks(self, calibrator: "Calibrator", backend: "TransformersBackend") -> dict[str, dict[str, Any]]:
        peaks: dict[str, dict[str, Any]] = {}
        progress = Progress("calibrate", len(self.reading.records), "prompts")
        for batch in with_little_padding(map(vars, self.reading.records), self.batch_size):
            found = calibrator.peaks(backend, requests(batch, calibrator.decoding, seed=0))
            peaks.update(zip((row["prompt_id"] for row in batch), found, strict=True))
            progress.advance(len(batch))
        return peaks

    def _decoding(self, before: "Calibration") -> Decoding:
        from pydantic import ValidationError

        settings = {key: getattr(before, key) if value is None else value for key, value in self.sampling.items()}
        try:
            return Decoding.model_validate({key: value for key, value in settings.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg'].lower()}") from error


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
    batch_size: BatchSize = BATCH_SIZE,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Fit a SafeStart bundle's thresholds to your own benign prompts, without training.

    Writes a new bundle, and prints its folder. Give the sampling that the traffic will use.
    """
    taus, out = served_taus(tau, more_tau), new_folder(out, bundle, "calibrated")

    from upsafe.data.records import ANY_LABELS

    sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
    traffic = Traffic(file, read_quietly(file, column, needs=(ANY_LABELS,)), taus, sampling, batch_size)

    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.find(bundle)
    traffic.calibrate(opened, base, Runtime.choose(device, dtype), out)
    say_uncertified(opened)
    print(out)


def rebase(
    bundle: Path,
    model: Annotated[str, typer.Argument(help="A folder or hub id: the bundle's base model, trained further.")],
    file: Annotated[Path | None, typer.Argument(help="Benign prompts to recalibrate a SafeStart bundle on.")] = None,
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
    batch_size: BatchSize = BATCH_SIZE,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Put a bundle on a further-trained copy of its base model, and recalibrate it there.

    Writes a new bundle, and prints its folder. Nothing is trained.
    """
    taus, out = served_taus(tau, more_tau), new_folder(out, bundle, "rebased")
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
    if opened.calibration and not (file or keep_thresholds):
        raise UserError("name a file of benign prompts to recalibrate on, or give --keep-thresholds")
    if file and not opened.calibration:
        raise UserError(f"{bundle} has the method {opened.method}, which has no thresholds; leave the file out")
    reading = file and read_quietly(file, column, needs=(ANY_LABELS,))
    moved = opened.moved_to(identify(model, revision).with_chat(chosen_by_the_user(opened.base.chat)))
    if file and reading:
        sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
        Traffic(file, reading, taus, sampling, batch_size).calibrate(moved, None, Runtime.choose(device, dtype), out)
    else:
        with atomic_folder(out) as folder:
            save_for_sharing(moved, folder)
        say("warning: nothing was recalibrated, so each τ may do more or less on this model than it did before")
    say_uncertified(opened)
    print(out)
