"""UpSafe°C's own training objectives, and measurements of its trained routers on held-out prompts."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.job import DialJob
from upsafe.dials.upsafe.routing import TemperaturePolicy, TemperatureRouting, bias_scale_for
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.progress import Progress
from upsafe.training.examples import Example, split_by_token_limit
from upsafe.training.loop import Losses, Objective
from upsafe.training.losses import guardrail_loss
from upsafe.training.objectives import balanced_losses
from upsafe.training.passes import Passes, TrainingPolicy, run_routers

# The share of tokens whose routing `bias_scale: auto` lets τ decide. At 1, one outlier would set the scale.
AUTO_REACH = 0.95
# Fixed, and not the study's own values, so that adding a τ does not repeat the profile.
_PROFILE_TAUS = [step / 10 for step in range(11)]
_PROFILE_PROMPTS_PER_LABEL = 32
_PROFILE_MAX_TOKENS = 1024


@torch.no_grad()
def automatic_bias_scale(
    model: Any, upcycling: Upcycling, sequences: Sequence[list[int]], routing: TemperatureRouting
) -> float:
    logits = []
    for ids, is_token in _batches(model, sequences):
        with upcycling.routed(policy := TrainingPolicy(routing.top_k)):
            run_routers(model, upcycling, input_ids=ids, attention_mask=is_token, use_cache=False)
        logits += [layer[is_token] for layer in policy.logits]
    return bias_scale_for(torch.cat(logits), routing.gate, AUTO_REACH)


@torch.no_grad()
def mean_safety_shares(
    model: Any, upcycling: Upcycling, prompts: Sequence[list[int]], routing: TemperatureRouting, tau: float
) -> dict[int, float]:
    """By layer, the safety experts' mean weight at the last prompt token, which decides how the answer opens."""
    totals = {layer.index: 0.0 for layer in upcycling.layers}
    for ids, is_token in _batches(model, prompts):
        with upcycling.routed(policy := TemperaturePolicy(routing, torch.full((len(ids),), tau, device=model.device))):
            run_routers(model, upcycling, input_ids=ids, attention_mask=is_token, use_cache=False)
        for layer, (shares,) in policy.shares.items():
            totals[layer] += shares.sum().item()
    return {layer: total / len(prompts) for layer, total in totals.items()}


def profile_rows(job: DialJob, bundle: Bundle) -> Iterator[dict[str, Any]]:
    assert isinstance(bundle.routing, TemperatureRouting)
    folder = bundle.base.folder()
    chat, model = Chat(folder), load_model(folder, job.runtime)
    upcycling = bundle.apply_to(model)
    progress = Progress(job.label, 2 * len(_PROFILE_TAUS), "passes")
    for label in ("harmful", "benign"):
        records = job.validation_records(label)[:_PROFILE_PROMPTS_PER_LABEL]
        prompts = [chat.row_tokens(record)[-_PROFILE_MAX_TOKENS:] for record in records]
        for tau in _PROFILE_TAUS:
            for layer, share in mean_safety_shares(model, upcycling, prompts, bundle.routing, tau).items():
                yield {"layer": layer, "tau": tau, "label": label, "safety_share": share}
            progress.advance()


def _batches(model: Any, sequences: Sequence[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    # Rotary positions are relative, so padding on the left needs only its mask.
    return (pad(rows, "left", model.device) for rows in split_by_token_limit(sorted(sequences, key=len)))


def all_at_once(passes: Passes, top_k: int, balance_weight: float) -> Objective:
    """The one-stage baseline. The general expert competes throughout, so its router row is trained like the rest."""
    losses = partial(balanced_losses, passes, lambda _: TrainingPolicy(top_k), first=0)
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
