"""The objective that trains safety experts, and its parts for other objectives. Losses are means over the layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from upsafe.training.examples import Batch, Example
from upsafe.training.loop import Losses, Objective
from upsafe.training.losses import balance_loss
from upsafe.training.passes import Passes, RecordingPolicy, TrainingPolicy


def safety_experts(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """Stage 1: the safety experts and the routers, with the general expert masked."""
    losses = partial(balanced_losses, passes, lambda _: TrainingPolicy(top_k, mask_general=True))
    return Objective(passes.upcycling.added(), losses, balance_weight)


def balanced_losses(
    passes: Passes, policy_for: Callable[[Batch], RecordingPolicy], examples: Sequence[Example], first: int = 1
) -> Iterator[Losses]:
    """The next-token loss and the load-balancing loss of a micro-batch, one forward pass at a time.

    The balancing loss needs the experts chosen in the whole micro-batch. If that takes several passes, they are all
    routed once beforehand.
    """
    batches, counted = passes.batches(examples), []
    for batch in batches if len(batches) > 1 else ():
        passes.route(batch, policy := policy_for(batch))
        counted.append(chosen_experts(policy, batch))
    for batch in batches:
        next_token = passes.loss(batch, policy := policy_for(batch))
        chosen = torch.cat(counted, dim=1) if counted else chosen_experts(policy, batch)
        yield Losses(batch.examples, next_token, mean_balance_loss(policy, batch, chosen, first))


def chosen_experts(policy: RecordingPolicy, batch: Batch) -> Tensor:
    """The experts that each routed token chose, as [layers, tokens, K]."""
    return torch.stack([route.experts[batch.is_routed] for route in policy.routes])


def mean_balance_loss(policy: RecordingPolicy, batch: Batch, chosen: Tensor, first: int = 1) -> Tensor:
    layers = zip(policy.logits, chosen, strict=True)
    return torch.stack([balance_loss(logits[batch.is_routed], experts, first) for logits, experts in layers]).mean()
