"""The paper's losses, and the objective that trains safety experts. Routing losses are means over the layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from upsafe.dials.safestart.experts import Prefixes, RefusalGroup
from upsafe.training.passes import RecordingPolicy, TrainingPolicy
from upsafe.dials.safestart.experts import ScriptedPolicy
from upsafe.training.examples import Batch, Example
from upsafe.training.loop import Losses, Objective
from upsafe.training.losses import balance_loss, guardrail_loss
from upsafe.training.passes import Passes


def safety_experts(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """Stage 1: the safety experts and the routers, with the general expert masked."""
    losses = partial(_balanced, passes, lambda _: TrainingPolicy(top_k, mask_general=True))
    return Objective(passes.upcycling.added(), losses, balance_weight)


def all_at_once(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """The one-stage baseline. The general expert competes throughout, so its router row is trained like the rest."""
    losses = partial(_balanced, passes, lambda _: TrainingPolicy(top_k), first=0)
    return Objective(passes.upcycling.added(), losses, balance_weight)


def rehearsed_refusals(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """SafeStart's stage 1: the safety experts and the routers, on the tokens that each example engages."""

    def losses(rehearsals: Sequence[RefusalGroup]) -> Iterator[Losses]:
        takes, prefixes = [take for each in rehearsals for take in each.takes], [each.prefix for each in rehearsals]
        tokens = len(takes) * (max(map(len, prefixes)) + max(map(len, takes)))
        # A shared prompt lives in a cache of every layer, which a second computation would add to again.
        if passes.lower or passes.activations.recomputes(tokens):
            whole = [example for rehearsal in rehearsals for example in rehearsal.whole()]
            yield from _balanced(passes, lambda batch: ScriptedPolicy(top_k, batch.is_routed), whole)
            return
        with passes.routed(ScriptedPolicy(top_k, torch.tensor(False, device=passes.device))):
            read = Prefixes.read(passes.model, prefixes, [len(each.takes) for each in rehearsals])
        batch = Batch.of(takes, passes.device)
        with passes.routed(policy := ScriptedPolicy(top_k, batch.is_routed)):
            hidden = read.continued(passes.model, batch.ids)
        yield Losses(takes, passes.loss_from(hidden, batch), _balance(policy, batch, _chosen(policy, batch)))

    return Objective(passes.upcycling.added(), losses, balance_weight)


def soft_guardrail(passes: Passes, top_k: int, guardrail_weight: float) -> Objective:
    """Stage 2: the routers alone. Every token takes its example's label."""

    def losses(examples: Sequence[Example]) -> Iterator[Losses]:
        for batch in passes.batches(examples):
            next_token = passes.loss(batch, policy := TrainingPolicy(top_k))
            harmful = batch.harmful[:, None].expand_as(batch.ids)[batch.is_routed]
            by_layer = [guardrail_loss(logits[batch.is_routed], harmful) for logits in policy.logits]
            yield Losses(batch.examples, next_token, torch.stack(by_layer).mean())

    return Objective(passes.upcycling.routers(), losses, guardrail_weight)


def _balanced(
    passes: Passes, policy_for: Callable[[Batch], RecordingPolicy], examples: Sequence[Example], first: int = 1
) -> Iterator[Losses]:
    """Given the whole micro-batch's choices, L_aux is a mean over tokens. So several passes first count the choices."""
    batches, counted = passes.batches(examples), []
    for batch in batches if len(batches) > 1 else ():
        passes.route(batch, policy := policy_for(batch))
        counted.append(_chosen(policy, batch))
    for batch in batches:
        next_token = passes.loss(batch, policy := policy_for(batch))
        chosen = torch.cat(counted, dim=1) if counted else _chosen(policy, batch)
        yield Losses(batch.examples, next_token, _balance(policy, batch, chosen, first))


def _chosen(policy: RecordingPolicy, batch: Batch) -> Tensor:
    """[layers, tokens, K]"""
    return torch.stack([route.experts[batch.is_routed] for route in policy.routes])


def _balance(policy: RecordingPolicy, batch: Batch, chosen: Tensor, first: int = 1) -> Tensor:
    layers = zip(policy.logits, chosen, strict=True)
    return torch.stack([balance_loss(logits[batch.is_routed], own, first) for logits, own in layers]).mean()
