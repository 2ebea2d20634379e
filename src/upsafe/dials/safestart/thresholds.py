"""Turning benign responses' peak scores into thresholds at which τ is the share of such responses that is touched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from upsafe.dials.safestart.routing import START, levels


def fit_thresholds(peaks: Tensor, watch_share: float) -> Tensor:
    """From peaks [n, 2], the thresholds [n + 2, 2] whose row k touches a fresh response with chance k / (n + 1).

    Each threshold steps down through its own peaks, at a pace set by its share. Row k is where they stand once they
    have reached k different responses. A fresh response is as likely as any of the n to be among those, which gives
    the chance: exactly with the watch off, and closely with it on. The last row, for τ = 1, engages the whole window.
    """
    n = len(peaks)
    ranked, responses = peaks.sort(dim=0, descending=True, stable=True)
    times = torch.arange(1, n + 1, dtype=torch.float64)[:, None] / torch.tensor([1 - watch_share, watch_share])
    times[ranked == -torch.inf] = torch.inf  # A response that ended inside the window gives the watch nothing to reach.
    turns = times.flatten().argsort(stable=True).argsort().view(n, 2)
    reached_at = torch.empty_like(turns).scatter_(0, responses, turns).amin(1).sort().values
    steps_taken = torch.searchsorted(turns.T.contiguous(), reached_at.repeat(2, 1), right=True).T
    never = torch.full((1, 2), torch.inf)
    rows = torch.cat([never, ranked]).gather(0, steps_taken.minimum(times.isfinite().sum(0)))
    thresholds = torch.cat([never, rows, rows[-1:]])
    thresholds[-1, START] = -torch.inf
    return thresholds


def touched_shares(peaks: Tensor, thresholds: Tensor, taus: Sequence[float]) -> Tensor:
    return (peaks > thresholds[levels(torch.tensor(taus), len(thresholds)), None]).any(-1).double().mean(-1)


def resplit(peaks: Tensor, watch_share: float, taus: Sequence[float], n_resplits: int) -> Tensor:
    """The touched share [resplits, τ] of one random half of the responses, with thresholds from the other half."""
    generator = torch.Generator().manual_seed(0)
    halves = (peaks[torch.randperm(len(peaks), generator=generator)].tensor_split(2) for _ in range(n_resplits))
    return torch.stack([touched_shares(fresh, fit_thresholds(known, watch_share), taus) for known, fresh in halves])
