"""Fitting a SafeStart bundle's thresholds to a user's file of benign prompts, for `calibrate` and `rebase`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from upsafe.backends.backend import Decoding
from upsafe.backends.batches import requests, with_little_padding
from upsafe.cli.options import taus_given
from upsafe.errors import UserError
from upsafe.model.calibration import check_enough_prompts, check_room
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.data.records import Reading, Record
    from upsafe.model.bundle import Bundle
    from upsafe.model.calibration import Calibration
    from upsafe.model.runtime import Runtime
    from upsafe.stages.calibrate import Calibrator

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
        from upsafe.files import atomic_folder
        from upsafe.model.safestart import WindowRule
        from upsafe.model.sharing import save_for_sharing
        from upsafe.stages.calibrate import Calibrator, outlook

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
            say(outlook(answered, thresholds, tau))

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
