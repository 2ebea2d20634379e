"""Plain LoRA fine-tuning of every matrix, as a baseline."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from upsafe.model.adapters import lora_config
from upsafe.model.layer import decoder_layers
from upsafe.training.examples import Batch, Example, split_by_token_limit
from upsafe.training.loop import Curve, LoopContext, Losses, Objective, optimise
from upsafe.training.losses import next_token_loss
from upsafe.training.memory import LIMITS
from upsafe.training.passes import called_through
from upsafe.training.settings import Schedule

# Use activation checkpointing above this many tokens × layers × hidden size. Each takes about 60 bytes otherwise.
_RECOMPUTE_ABOVE = 2**26


def fine_tune(model: Any, rank: int, schedule: Schedule, run: LoopContext) -> tuple[dict[str, Tensor], Curve]:
    """Train a LoRA adapter. Return its weights, under peft's names, and the loss curve."""
    torch.manual_seed(run.seed)
    adapted = get_peft_model(model, lora_config(rank))
    factors = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    curve = optimise(Objective(factors, partial(_losses, model), 0), schedule, run)
    return get_peft_model_state_dict(adapted, save_embedding_layers=False), curve


def _losses(model: Any, examples: Sequence[Example]) -> Iterator[Losses]:
    config, recompute = model.config, partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    for rows in split_by_token_limit(examples, LIMITS.pass_tokens):
        batch = Batch.of(rows, model.device)
        is_large = batch.ids.numel() * config.num_hidden_layers * config.hidden_size > _RECOMPUTE_ABOVE
        with (
            torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16, False),
            called_through(recompute, decoder_layers(model)) if is_large else nullcontext(),
        ):
            hidden = model.model(input_ids=batch.ids, use_cache=False).last_hidden_state
        tokens_at_once = max(1, LIMITS.logits // config.vocab_size)
        loss = next_token_loss(model, hidden, batch.ids, batch.is_response, tokens_at_once)
        yield Losses(rows, loss, torch.zeros_like(loss))
