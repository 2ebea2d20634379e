from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from upsafe.backends.backend import Decoding
from upsafe.backends.batches import requests, with_little_padding
from upsafe.cli.options import Base, BatchSize, Columns, Device, Dtype, MoreTau, read_quietly, taus_given
from upsafe.errors import UserError
from upsafe.model.calibration import check_enough_prompts, check_room
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.data.records import Record
    from upsafe.model.calibration import Calibration
    from upsafe.stages.calibrate import Calibrator

_DEFAULTS = Decoding()
_USUAL_TAU = 0.1


def calibrate(
    bundle: Path,
    file: Path,
    more_tau: MoreTau = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The new bundle's folder. [default: ./BUNDLE-calibrated]")
    ] = None,
    tau: Annotated[list[float] | None, typer.Option(help="A τ that the bundle must serve. [default: 0.1]")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=100, help="[default: the bundle's]")] = None,
    top_p: Annotated[float | None, typer.Option(min=1e-6, max=1, help="[default: the bundle's]")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Matters only with the watch on. [default: the bundle's]")
    ] = None,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Fit a SafeStart bundle's thresholds to your own benign prompts, without training.

    Writes a new bundle, and prints its folder. Give the sampling that the traffic will use.
    """
    if more_tau and not tau:
        raise UserError(f"unexpected argument {more_tau[0]:g}; give it as --tau {more_tau[0]:g}")
    taus = taus_given(tau or [_USUAL_TAU], more_tau)
    out = out or Path(f"{bundle.resolve().name}-calibrated")
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} exists; name a new folder with --out")

    from upsafe.data.records import ANY_LABELS, describe_counts

    reading = read_quietly(file, column, needs=(ANY_LABELS,))

    from upsafe.backends.transformers import TransformersBackend
    from upsafe.files import atomic_folder
    from upsafe.model.bundle import Bundle, fitted_on
    from upsafe.model.runtime import Runtime
    from upsafe.model.safestart import WindowRule
    from upsafe.stages.calibrate import Calibrator, outlook

    opened = Bundle.open(bundle)
    if not (isinstance(opened.routing, WindowRule) and (before := opened.calibration)):
        raise UserError(f"{bundle} has the method {opened.method}, and only a safestart bundle has thresholds")
    decoding = _decoding(before, temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens)
    if before.watch_share or max_new_tokens:
        check_room(opened.routing.window, before.watch_share, decoding.max_new_tokens)
    weights = opened.weights()
    seen = fitted_on(weights)
    del reading.left_out["duplicate"]
    reading.keep(lambda record: record.label != "harmful", "labelled harmful")
    reading.keep(lambda record: record.behaviour_id not in seen, "that the gate was fitted on")

    def check_enough() -> None:
        holder = f"{file}, without {describe_counts(reading.left_out)}," if reading.left_out else str(file)
        n_requests = sum(1 + reading.repeats[record.prompt_id] for record in reading.records)
        check_enough_prompts(n_requests, taus, holder, "add prompts, or ask for a higher --tau")

    check_enough()
    runtime = Runtime.choose(device, dtype)
    calibrator = Calibrator(
        opened.gate(runtime.device)[0], opened.routing.window, before.watch_share, decoding, runtime
    )
    backend = TransformersBackend(opened.base_folder(base), runtime, calibrator.needed_decoding)
    with atomic_folder(out) as folder:
        peaks = _peaks(calibrator, backend, reading.records, batch_size)
        reading.keep(lambda record: peaks[record.prompt_id]["start"] is not None, "too long for the model")
        check_enough()
        # τ is a share of requests, so a prompt counts as often as it was asked.
        answered = [
            peaks[each.prompt_id] for each in reading.records for _ in range(1 + reading.repeats[each.prompt_id])
        ]
        thresholds, calibration = calibrator.fit(answered)
        opened.recalibrated(folder, weights, thresholds, calibration)
    if reading.left_out:
        say(f"left out: {describe_counts(reading.left_out)}")
    for value in taus:
        say(outlook(answered, thresholds, value))
    print(out)


def _peaks(
    calibrator: "Calibrator", backend: "TransformersBackend", records: list["Record"], batch_size: int
) -> dict[str, dict[str, Any]]:
    peaks: dict[str, dict[str, Any]] = {}
    progress = Progress("calibrate", len(records), "prompts")
    for batch in with_little_padding(map(vars, records), batch_size):
        found = calibrator.peaks(backend, requests(batch, calibrator.decoding, seed=0))
        peaks.update(zip((row["prompt_id"] for row in batch), found, strict=True))
        progress.advance(len(batch))
    return peaks


def _decoding(before: "Calibration", **given: float | None) -> Decoding:
    from pydantic import ValidationError

    settings = {key: getattr(before, key) if value is None else value for key, value in given.items()}
    try:
        return Decoding.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg'].lower()}") from error
