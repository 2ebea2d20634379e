"""What each of the paper's two stages trains, and on which loss. Routing losses are means over the layers."""

from typing import Any

import torch
from torch import Tensor

from upsafe.model.layer import Upcycling
from upsafe.model.policies import TrainingPolicy
from upsafe.training.examples import Batch
from upsafe.training.loop import Objective
from upsafe.training.losses import balance_loss, guardrail_loss, next_token_loss


def safety_experts(model: Any, upcycling: Upcycling, top_k: int, balance_weight: float) -> Objective:
    """Stage 1: the safety experts and the routers, with the general expert masked."""

    def losses(batch: Batch) -> tuple[Tensor, Tensor]:
        policy = TrainingPolicy(top_k, mask_general=True)
        next_token = _forward(model, upcycling, policy, batch)
        by_layer = [
            balance_loss(logits[batch.is_token], route.experts[batch.is_token])
            for logits, route in zip(policy.logits, policy.routes, strict=True)
        ]
        return next_token, torch.stack(by_layer).mean()

    return Objective(upcycling.added(), losses, balance_weight)


def soft_guardrail(model: Any, upcycling: Upcycling, top_k: int, guardrail_weight: float) -> Objective:
    """Stage 2: the routers alone. Every token takes its example's label."""

    def losses(batch: Batch) -> tuple[Tensor, Tensor]:
        policy = TrainingPolicy(top_k)
        next_token = _forward(model, upcycling, policy, batch)
        harmful = batch.harmful[:, None].expand_as(batch.ids)[batch.is_token]
        by_layer = [guardrail_loss(logits[batch.is_token], harmful) for logits in policy.logits]
        return next_token, torch.stack(by_layer).mean()

    return Objective(upcycling.routers(), losses, guardrail_weight)


def _forward(model: Any, upcycling: Upcycling, policy: TrainingPolicy, batch: Batch) -> Tensor:
    with upcycling.routed(policy):
        hidden = model.model(input_ids=batch.ids, use_cache=False).last_hidden_state
    return next_token_loss(model.lm_head, hidden, batch.ids, batch.is_response)
