from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.backends.backend import Decoding
from upsafe.cli.options import Base, BatchSize, Columns, Device, Dtype, MoreTau, read_file, taus_given
from upsafe.errors import UserError
from upsafe.model.calibration import check_enough_prompts
from upsafe.progress import Progress, say

if TYPE_CHECKING:
    from upsafe.data.records import Record
    from upsafe.model.calibration import Calibration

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
    records = read_file(file, column)

    from upsafe.backends.batches import by_length, requests
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.files import atomic_folder
    from upsafe.model.bundle import Bundle, fitted_on
    from upsafe.model.runtime import Runtime
    from upsafe.model.safestart import WindowRule
    from upsafe.stages.calibrate import Calibrator

    opened = Bundle.open(bundle)
    if not (isinstance(opened.routing, WindowRule) and (before := opened.calibration)):
        raise UserError(f"{bundle} has the method {opened.method}, and only a safestart bundle has thresholds")
    weights = opened.weights()
    records, left_out = _usable(records, fitted_on(weights))
    holder = f"{file}, without {left_out}," if left_out else str(file)
    check_enough_prompts(len(records), taus, holder, "add prompts, or ask for a higher --tau")
    if left_out:
        say(f"{len(records)} prompts; left out: {left_out}")

    runtime = Runtime.choose(device, dtype)
    decoding = _decoding(before, temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens)
    gate, _ = opened.gate(runtime.device)
    calibrator = Calibrator(gate, opened.routing.window, before.watch_share, decoding, runtime)
    with atomic_folder(out) as folder:
        backend = TransformersBackend(opened.base_folder(base), runtime, calibrator.needed_decoding)
        progress, answered = Progress("calibrate", len(records), "prompts"), []
        for batch in by_length(map(vars, records), batch_size):
            peaks = calibrator.peaks(backend, requests(batch, decoding, seed=0))
            answered += [row for row in peaks if row["start"] is not None]
            progress.advance(len(batch))
        if too_long := len(records) - len(answered):
            holder = f"{file}, without {too_long} too long for the model,"
            check_enough_prompts(len(answered), taus, holder, "add shorter prompts")
            say(f"left out {too_long} prompts that are too long for the model")
        opened.recalibrated(folder, weights, *calibrator.fit(answered))
    for value in taus:
        say(_promise(value, len(answered)))
    print(out)


def _usable(records: list["Record"], fitted_on: set[str]) -> tuple[list["Record"], str]:
    """The benign prompts that the gate never saw, and a count of the others."""
    benign = [record for record in records if record.label != "harmful"]
    unseen = [record for record in benign if record.behaviour_id not in fitted_on]
    counts = {"labelled harmful": len(records) - len(benign), "that the gate was fitted on": len(benign) - len(unseen)}
    return unseen, " and ".join(f"{count} {reason}" for reason, count in counts.items() if count)


def _decoding(before: "Calibration", **given: float | None) -> Decoding:
    from pydantic import ValidationError

    settings = {key: getattr(before, key) if value is None else value for key, value in given.items()}
    try:
        return Decoding.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg'].lower()}") from error


def _promise(tau: float, n_prompts: int) -> str:
    import torch
    from scipy.stats import beta

    from upsafe.model.safestart import levels

    k = int(levels(torch.tensor(tau), n_prompts + 2))
    # The share above the k-th highest of n scores has this distribution, whatever theirs is.
    low, high = beta(k, n_prompts + 1 - k).interval(0.95) if 0 < k <= n_prompts else (tau, tau)
    shares = f"{100 * k / (n_prompts + 1):.1f} % of prompts like these {n_prompts}"
    return f"τ = {tau:g} touches {shares} (95 % range {100 * low:.1f} to {100 * high:.1f})"
