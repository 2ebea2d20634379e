"""Fitting a bundle's thresholds to the user's own prompts or log, for `upsafe calibrate` and `upsafe rebase`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from upsafe.backends.backend import Decoding, Row, requests, with_little_padding
from upsafe.backends.transformers import TransformersBackend
from upsafe.conversation import decoded, system_prompt_of
from upsafe.data.identity import split_id
from upsafe.data.records import Reading, Record, describe_counts
from upsafe.dials.job import Traffic
from upsafe.dials.safestart.calibration import Calibration, check_enough_prompts
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting, fit_thresholds
from upsafe.dials.safestart.thresholds import Calibrator, as_tensor, describe_touch_rate
from upsafe.errors import UserError
from upsafe.files import atomic_folder
from upsafe.hashing import digest
from upsafe.model.bundle import Bundle
from upsafe.model.runtime import Runtime
from upsafe.model.sharing import save_for_sharing
from upsafe.progress import Progress, say
from upsafe.serving.drift import steady_keys, system_key
from upsafe.serving.traffic_log import gate_key, read_scores


def calibrate(bundle: Bundle, traffic: Traffic, base: Path | None, runtime: Runtime, out: Path) -> None:
    routing, reading = bundle.routing, traffic.reading
    assert isinstance(routing, SafeStartRouting)
    if reading is None:
        _calibrate_to_log(bundle, routing, traffic, base, out)
        return
    before = routing.require_calibration()
    gate = Gate.of(min(bundle.layers), bundle.weights(), runtime.device)
    calibrator = Calibrator(routing, gate, before.watch, _decoding(traffic, before), runtime)
    for key, value in traffic.sampling.items():
        if value is not None and getattr(before, key) is None:
            say(f"--{key.replace('_', '-')} is not needed: with the watch off, τ holds whatever it is")
    if (fitted_on := bundle.private_facts().fitted_on) is None:
        say("a shared bundle does not know its training prompts, so none of these is left out as one")
    seen = set(fitted_on or ())
    del reading.left_out["duplicate"]
    reading.keep(lambda record: record.label != "harmful", "labelled harmful")
    reading.keep(lambda record: split_id(record.behaviour_id) not in seen, "that the gate was fitted on")
    _check_enough(traffic, reading.left_out, len(_with_repeats(reading)))
    backend = TransformersBackend(bundle.base_folder(base), runtime, calibrator.needed_decoding)
    with atomic_folder(out) as folder:
        by_id = _scores(reading, traffic.batch_size, calibrator, backend)
        reading.keep(lambda record: by_id[record.prompt_id]["score"] is not None, "too long for the model")
        _check_enough(traffic, reading.left_out, len(_with_repeats(reading)))
        scored = [by_id[each.prompt_id] for each in _with_repeats(reading)]
        used = {split_id(record.behaviour_id) for record in reading.records}
        systems = steady_keys([system_key(system_prompt_of(decoded(each.history))) for each in _with_repeats(reading)])
        fitted = calibrator.fit(scored)
        save_for_sharing(bundle, folder, fitted, base_folder=base, calibrated_on=used, system_prompts=systems)
    _describe(traffic, reading.left_out, scored)


def _calibrate_to_log(
    bundle: Bundle, routing: SafeStartRouting, traffic: Traffic, base: Path | None, out: Path
) -> None:
    """The scores are those of the engine and precision that served, so no model is loaded."""
    if not routing.is_decided_by_score:
        raise UserError(f"{bundle.folder} has a gate that also reads the answer; calibrate it on a file of prompts")
    logged = read_scores(traffic.file, gate_key(bundle))
    _check_enough(traffic, logged.left_out, len(logged.scores))
    scored = [{"score": score} for score in logged.scores]
    # The digest is the secret that moves a shared bundle's thresholds off the scores.
    calibration = Calibration(len(scored), 0, digest(logged.scores), False, None, None, None, logged.runtime)
    fitted = replace(routing, calibration=calibration), {THRESHOLDS: fit_thresholds(as_tensor(scored), False)}
    with atomic_folder(out) as folder:
        save_for_sharing(bundle, folder, fitted, base_folder=base, system_prompts=steady_keys(logged.system_keys))
    say("every request in the log counts as benign, and each harmful one among them makes the dial touch less")
    _describe(traffic, logged.left_out, scored)


def _describe(traffic: Traffic, left_out: Counter[str], scored: Sequence[Row]) -> None:
    if left_out:
        say(f"left out: {describe_counts(left_out)}")
    for tau in traffic.taus:
        say(describe_touch_rate(scored, tau))


def _with_repeats(reading: Reading) -> list[Record]:
    """τ is a share of requests, so a prompt counts as often as it was asked."""
    return [each for each in reading.records for _ in range(1 + reading.repeats[each.prompt_id])]


def _check_enough(traffic: Traffic, left_out: Counter[str], count: int) -> None:
    holder = f"{traffic.file}, without {describe_counts(left_out)}," if left_out else str(traffic.file)
    check_enough_prompts(count, traffic.taus, holder, "add prompts, or ask for a higher --tau")


def _scores(
    reading: Reading, size: int, calibrator: Calibrator, backend: TransformersBackend
) -> dict[str, dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    progress = Progress("calibrate", len(reading.records), "prompts")
    for batch in with_little_padding(map(vars, reading.records), size):
        found = calibrator.scores(backend, requests(batch, calibrator.needed_decoding, seed=0))
        by_id.update(zip((row["prompt_id"] for row in batch), found, strict=True))
        progress.advance(len(batch))
    return by_id


def _decoding(traffic: Traffic, before: Calibration) -> Decoding:
    settings = {key: getattr(before, key) if value is None else value for key, value in traffic.sampling.items()}
    try:
        return Decoding.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg'].lower()}") from error
