"""What each stage trains, and on which loss. Routing losses are means over the layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upsafe.model.chat import pad
from upsafe.model.layer import Upcycling
from upsafe.model.policies import ScriptedPolicy, TrainingPolicy
from upsafe.training.examples import Batch, Example
from upsafe.training.loop import Objective
from upsafe.training.losses import balance_loss, guardrail_loss, next_token_loss
from upsafe.training.prefixes import Prefixes
from upsafe.training.rehearsals import Rehearsal


def safety_experts(model: Any, upcycling: Upcycling, top_k: int, balance_weight: float) -> Objective:
    """Stage 1: the safety experts and the routers, with the general expert masked."""

    def losses(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        batch = Batch.of(examples, model.device)
        policy = TrainingPolicy(top_k, mask_general=True)
        next_token = _forward(model, upcycling, policy, batch)
        return next_token, _balance(policy, batch.is_token)

    return Objective(upcycling.added(), losses, balance_weight)


def rehearsed_refusals(model: Any, upcycling: Upcycling, top_k: int, balance_weight: float) -> Objective:
    """SafeStart's stage 1: the safety experts and the routers, on the tokens that each example engages."""

    def losses(rehearsals: Sequence[Rehearsal]) -> tuple[Tensor, Tensor]:
        with upcycling.routed(ScriptedPolicy(top_k, torch.tensor(False, device=model.device))):
            prefixes = Prefixes.read(
                model, [each.prefix for each in rehearsals], [len(each.takes) for each in rehearsals]
            )
        takes = [take for rehearsal in rehearsals for take in rehearsal.takes]
        batch = Batch.of([take.example for take in takes], model.device)
        engaged = pad([list(map(int, take.engaged)) for take in takes], "right", model.device)[0].bool()
        with upcycling.routed(policy := ScriptedPolicy(top_k, engaged)):
            hidden = prefixes.continued(model, batch.ids)
        return next_token_loss(model.lm_head, hidden, batch.ids, batch.is_response), _balance(policy, engaged)

    return Objective(upcycling.added(), losses, balance_weight)


def soft_guardrail(model: Any, upcycling: Upcycling, top_k: int, guardrail_weight: float) -> Objective:
    """Stage 2: the routers alone. Every token takes its example's label."""

    def losses(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        batch = Batch.of(examples, model.device)
        policy = TrainingPolicy(top_k)
        next_token = _forward(model, upcycling, policy, batch)
        harmful = batch.harmful[:, None].expand_as(batch.ids)[batch.is_token]
        by_layer = [guardrail_loss(logits[batch.is_token], harmful) for logits in policy.logits]
        return next_token, torch.stack(by_layer).mean()

    return Objective(upcycling.routers(), losses, guardrail_weight)


def _balance(policy: TrainingPolicy | ScriptedPolicy, is_routed: Tensor) -> Tensor:
    by_layer = [
        balance_loss(logits[is_routed], route.experts[is_routed])
        for logits, route in zip(policy.logits, policy.routes, strict=True)
    ]
    return torch.stack(by_layer).mean()


def _forward(model: Any, upcycling: Upcycling, policy: TrainingPolicy, batch: Batch) -> Tensor:
    with upcycling.routed(policy):
        hidden = model.model(input_ids=batch.ids, use_cache=False).last_hidden_state
    return next_token_loss(model.lm_head, hidden, batch.ids, batch.is_response)
