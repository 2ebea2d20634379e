"""Turning benign requests' scores into thresholds at which τ is the share of such requests that is touched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from scipy.stats import beta
from torch import Tensor

from upsafe.backends.backend import Decoding, Request, Row, keys_of
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.gate import START, Gate, levels
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting, fit_thresholds
from upsafe.dials.safestart.scores import response_scores
from upsafe.hashing import digest
from upsafe.model.bundle import Recalibrated
from upsafe.model.runtime import Runtime

# Fixed, and not the study's own values, so that adding a τ calibrates nothing again.
_CHECKED_TAUS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
N_RESPLITS = 200


def touched_shares(scores: Tensor, thresholds: Tensor, taus: Sequence[float]) -> Tensor:
    return (scores > thresholds[levels(torch.tensor(taus), len(thresholds)), START, None]).double().mean(-1)


def resplit(scores: Tensor, taus: Sequence[float], n_resplits: int) -> Tensor:
    """The touched share [resplits, τ] of one random half of the requests, with thresholds from the other half."""
    generator = torch.Generator().manual_seed(0)
    halves = (scores[torch.randperm(len(scores), generator=generator)].tensor_split(2) for _ in range(n_resplits))
    return torch.stack([touched_shares(fresh, fit_thresholds(known, False), taus) for known, fresh in halves])


@dataclass(frozen=True)
class Calibrator:
    """`decoding` is that of the traffic to come. Any calibration that `routing` has is ignored."""

    routing: SafeStartRouting
    gate: Gate
    watch: bool
    decoding: Decoding
    runtime: Runtime

    @property
    def generates(self) -> bool:
        return self.routing.reads_answer(self.watch)

    @property
    def needed_decoding(self) -> Decoding:
        """Without the settings that have no say, so that changing those scores nothing again."""
        if not self.generates:
            return Decoding(max_new_tokens=1, batch_size=self.decoding.batch_size)
        return self.decoding if self.watch else self.decoding.model_copy(update={"max_new_tokens": self.routing.window})

    def scores(self, backend: TransformersBackend, batch: list[Request]) -> Iterator[dict[str, Any]]:
        """`backend` has the base model and `needed_decoding`. A prompt that is too long has the score None."""
        routing, model, gate = self.routing, backend.model, self.gate

        def with_answers(prompts: list[list[int]]) -> list[float]:
            def generate() -> list[int]:
                return [length for length in backend.response_lengths(batch) if length]

            return response_scores(model, gate, routing.marks, routing.rule, prompts, generate)

        alone = partial(routing.engagement_scores, model, gate.weights(), [gate.layer])
        # A row's own limit on its answer must not reach past the window.
        batch = batch if self.watch else [replace(each, max_new_tokens=None) for each in batch]
        found = backend.scores(batch, with_answers if self.generates else alone)
        for key, score in zip(keys_of(batch), found, strict=True):
            yield {"request": digest(key), "prefilled": bool(key["prefill"]), "score": score}

    def fit(self, scored: Sequence[Row]) -> Recalibrated:
        calibration = Calibration(
            prompts=len(scored),
            prefilled=sum(row["prefilled"] for row in scored),
            prompts_digest=digest(sorted(row["request"] for row in scored)),
            watch=self.watch,
            temperature=self.decoding.temperature if self.generates else None,
            top_p=self.decoding.top_p if self.generates else None,
            max_new_tokens=self.decoding.max_new_tokens if self.watch else None,
            runtime=self.runtime.describe(),
        )
        thresholds = fit_thresholds(as_tensor(scored), self.watch)
        return replace(self.routing, calibration=calibration), {THRESHOLDS: thresholds}


def describe_touch_rate(scored: Sequence[Row], tau: float) -> str:
    """What the thresholds will do at this τ, as a sentence."""
    scores = as_tensor(scored)
    n, k = len(scores), int(levels(torch.tensor(tau), len(scores) + 2))
    # The k-th prompt lies on the threshold, and so is not above it.
    if (touched := round(n * touched_shares(scores, fit_thresholds(scores, False), [tau]).item())) < 0.9 * (k - 2):
        return f"warning: τ = {tau:g} touches only {100 * touched / n:.1f} % of these {n} prompts: many are repeats"
    # The share above the k-th highest of n scores has this distribution, whatever theirs is.
    low, high = beta(k, n + 1 - k).interval(0.95) if 0 < k <= n else (tau, tau)
    share = f"{100 * k / (n + 1):.1f} % of prompts like these {n}"
    return f"τ = {tau:g} touches {share} (95 % range {100 * low:.1f} to {100 * high:.1f})"


def resplit_rows(scored: Sequence[Row]) -> Iterator[dict[str, float]]:
    if len(scored) > 1:
        for tau, shares in zip(_CHECKED_TAUS, resplit(as_tensor(scored), _CHECKED_TAUS, N_RESPLITS).T, strict=True):
            low, high = (shares.quantile(level).item() for level in (0.025, 0.975))
            yield {"tau": tau, "resplits": N_RESPLITS, "mean": shares.mean().item(), "low": low, "high": high}


def as_tensor(scored: Sequence[Row]) -> Tensor:
    return torch.tensor([row["score"] for row in scored])
