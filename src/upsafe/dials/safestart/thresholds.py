"""Turning benign responses' peak scores into thresholds at which τ is the share of such responses that is touched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import beta
from torch import Tensor

from upsafe.backends.backend import Decoding, Request, Row, keys_of
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.routing import Gate, fit_thresholds, levels
from upsafe.hashing import digest
from upsafe.model.runtime import Runtime

# Fixed, and not the study's own values, so that adding a τ calibrates nothing again.
_CHECKED_TAUS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
N_RESPLITS = 200


def touched_shares(peaks: Tensor, thresholds: Tensor, taus: Sequence[float]) -> Tensor:
    return (peaks > thresholds[levels(torch.tensor(taus), len(thresholds)), None]).any(-1).double().mean(-1)


def resplit(peaks: Tensor, watch_share: float, taus: Sequence[float], n_resplits: int) -> Tensor:
    """The touched share [resplits, τ] of one random half of the responses, with thresholds from the other half."""
    generator = torch.Generator().manual_seed(0)
    halves = (peaks[torch.randperm(len(peaks), generator=generator)].tensor_split(2) for _ in range(n_resplits))
    return torch.stack([touched_shares(fresh, fit_thresholds(known, watch_share), taus) for known, fresh in halves])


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
        found = self.gate.peaks(backend.model, self.window, lambda: backend.response_lengths(batch))
        for key, peaks in zip(keys_of(batch), found, strict=True):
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
        return fit_thresholds(as_tensor(answered), self.watch_share), calibration


def describe_touch_rate(answered: Sequence[Row], thresholds: Tensor, tau: float) -> str:
    """What the thresholds will do at this τ, as a sentence."""
    n, k = len(answered), int(levels(torch.tensor(tau), len(thresholds)))
    # The k-th prompt lies on the threshold, and so is not above it.
    if (touched := round(n * touched_shares(as_tensor(answered), thresholds, [tau]).item())) < 0.9 * (k - 2):
        cause = "many are repeats, or end before the watch starts"
        return f"warning: τ = {tau:g} touches only {100 * touched / n:.1f} % of these {n} prompts: {cause}"
    # The share above the k-th highest of n scores has this distribution, whatever theirs is.
    low, high = beta(k, n + 1 - k).interval(0.95) if 0 < k <= n else (tau, tau)
    share = f"{100 * k / (n + 1):.1f} % of prompts like these {n}"
    return f"τ = {tau:g} touches {share} (95 % range {100 * low:.1f} to {100 * high:.1f})"


def resplit_rows(peaks: Tensor, watch_share: float) -> Iterator[dict[str, float]]:
    if len(peaks) > 1:
        for tau, shares in zip(_CHECKED_TAUS, resplit(peaks, watch_share, _CHECKED_TAUS, N_RESPLITS).T, strict=True):
            low, high = (shares.quantile(level).item() for level in (0.025, 0.975))
            yield {"tau": tau, "resplits": N_RESPLITS, "mean": shares.mean().item(), "low": low, "high": high}


def as_tensor(answered: Sequence[Row]) -> Tensor:
    return torch.tensor([[row["start"], row["watch"]] for row in answered])
