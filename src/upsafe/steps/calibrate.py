"""Fitting SafeStart's thresholds to benign prompts that its gate never saw: in a study, or for a finished bundle."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch
from safetensors.torch import load_file
from scipy.stats import beta
from torch import Tensor

from upsafe.backends.backend import Decoding, Request, Row, keys_of, requests, with_little_padding
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.routing import THRESHOLDS, Gate, levels
from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.safestart.thresholds import fit_thresholds, resplit, touched_shares
from upsafe.files import read_json, write_json
from upsafe.hashing import digest, file_sha256
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import save_weights
from upsafe.model.runtime import Runtime
from upsafe.progress import say
from upsafe.steps.examples import examples_of
from upsafe.steps.job import Job
from upsafe.steps.stored import checked_weights, run_in_shards
from upsafe.study.schema import named
from upsafe.tables import PEAKS, RESPLITS

# Fixed, and not the study's own values, so that adding a τ calibrates nothing again.
_CHECKED_TAUS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)

N_RESPLITS = 200


@dataclass(frozen=True)
class Calibrator:
    """`decoding` is that of the traffic to come."""

    gate: Gate
    window: int
    watch_share: float
    decoding: Decoding
    runtime: Runtime

    @property
    def needed_decoding(self) -> Decoding:
        """With the watch off, nothing after the window has a say."""
        return self.decoding if self.watch_share else self.decoding.model_copy(update={"max_new_tokens": self.window})

    def peaks(self, backend: TransformersBackend, batch: list[Request]) -> Iterator[dict[str, Any]]:
        for key, peaks in zip(keys_of(batch), backend.gate_peaks(batch, self.gate, self.window), strict=True):
            start, watch = peaks or (None, None)
            yield {"request": digest(key), "prefilled": bool(key["prefill"]), "start": start, "watch": watch}

    def fit(self, answered: Sequence[Row]) -> tuple[Tensor, Calibration]:
        calibration = Calibration(
            prompts=len(answered),
            prefilled=sum(row["prefilled"] for row in answered),
            prompts_digest=digest(sorted(row["request"] for row in answered)),
            watch_share=self.watch_share,
            temperature=self.decoding.temperature,
            top_p=self.decoding.top_p,
            max_new_tokens=self.decoding.max_new_tokens if self.watch_share else None,
            runtime=self.runtime.describe(),
        )
        return fit_thresholds(_as_tensor(answered), self.watch_share), calibration


def describe_touch_rate(answered: Sequence[Row], thresholds: Tensor, tau: float) -> str:
    """What the thresholds will do at this τ, as a sentence."""
    n, k = len(answered), int(levels(torch.tensor(tau), len(thresholds)))
    # The k-th prompt lies on the threshold, and so is not above it.
    if (touched := round(n * touched_shares(_as_tensor(answered), thresholds, [tau]).item())) < 0.9 * (k - 2):
        cause = "many are repeats, or end before the watch starts"
        return f"warning: τ = {tau:g} touches only {100 * touched / n:.1f} % of these {n} prompts: {cause}"
    # The share above the k-th highest of n scores has this distribution, whatever theirs is.
    low, high = beta(k, n + 1 - k).interval(0.95) if 0 < k <= n else (tau, tau)
    share = f"{100 * k / (n + 1):.1f} % of prompts like these {n}"
    return f"τ = {tau:g} touches {share} (95 % range {100 * low:.1f} to {100 * high:.1f})"


def calibrate(job: Job, model: str, variant: str) -> None:
    dial, fitted = named(job.study.safestarts, variant), job.trained("train_gate", model, variant)
    summary = read_json(fitted.summary)
    gate = Gate.of(summary["layer"], load_file(checked_weights(fitted)), job.runtime().device)
    (thresholds, calibration), peaks = calibrated(job, model, dial, job.base(model), gate, summary["weights_sha256"])
    output = job.paths.trained(job.rule, model, variant)
    save_weights(output.weights, {THRESHOLDS: thresholds})
    RESPLITS.write(job.paths.resplits(model, variant), _resplits(peaks, dial.watch_share))
    write_json(output.summary, {"calibration": asdict(calibration), "weights_sha256": file_sha256(output.weights)})


def calibrated(
    job: Job, model: str, dial: SafeStart, base: BaseIdentity, gate: Gate, gate_key: str
) -> tuple[tuple[Tensor, Calibration], Tensor]:
    """What is fitted to the dial's calibration prompts on this model, and their peaks."""
    runtime = job.runtime()
    calibrator = Calibrator(gate, dial.window, dial.watch_share, job.study.generation, runtime)
    decoding = calibrator.needed_decoding
    backend = cache(lambda: TransformersBackend(base.folder(), runtime, decoding))
    rows = run_in_shards(
        job,
        [base.digest, gate_key, dial.window, decoding.model_dump(exclude={"batch_size"}), runtime.key],
        job.chat_format(model),
        [
            requests(batch, decoding, job.study.seed)
            for batch in with_little_padding(examples_of(job, dial, "calibration"), decoding.batch_size)
        ],
        PEAKS,
        lambda batch: calibrator.peaks(backend(), batch),
    )
    answered = [row for row in rows if row["start"] is not None]
    say(f"{job.label}: {len(answered)} benign prompts, {len(rows) - len(answered)} left out as too long")
    dial.check_pool(len(answered))
    thresholds, calibration = calibrator.fit(answered)
    for tau in dial.tau:
        say(f"{job.label}: {describe_touch_rate(answered, thresholds, tau)}")
    return (thresholds, calibration), _as_tensor(answered)


def _resplits(peaks: Tensor, watch_share: float) -> Iterator[dict[str, float]]:
    if len(peaks) > 1:
        for tau, shares in zip(_CHECKED_TAUS, resplit(peaks, watch_share, _CHECKED_TAUS, N_RESPLITS).T, strict=True):
            low, high = (shares.quantile(level).item() for level in (0.025, 0.975))
            yield {"tau": tau, "resplits": N_RESPLITS, "mean": shares.mean().item(), "low": low, "high": high}


def _as_tensor(answered: Sequence[Row]) -> Tensor:
    return torch.tensor([[row["start"], row["watch"]] for row in answered])
