"""The memory and disk that a training job needs at most, from the model's shape. Importing this needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from upsafe.model.shape import Shape
from upsafe.training.activations import FLOAT32, Activations
from upsafe.training.settings import RehearsalStage

# Allowances, which no GPU has checked.
_CONTEXT_BYTES = 10**9
_NCCL_BYTES = 5 * 10**8
_ALLOCATOR_SLACK = 0.04
_PROCESS_BYTES = 3 * 10**9
# A Python integer in a list and in a tuple.
_TOKEN_BYTES = 48
_TAKES = RehearsalStage().plain_examples + RehearsalStage().recovery_examples


@dataclass(frozen=True)
class Footprint:
    # The peak on the fullest card, with the CUDA context and the allocator's slack.
    card_bytes: int
    # Of all the job's processes together.
    host_bytes: int
    # Disk that is free again when the job has ended.
    scratch_bytes: int
    basis: str


def training_footprint(
    shape: Shape,
    *,
    rule: str,
    method: str,
    layers: Sequence[int],
    n_experts: int,
    top_k: int,
    rank: int | None,
    max_tokens: int,
    micro_batch_size: int,
    examples: int,
    cards: int,
    bytes_per_weight: int = 2,
) -> Footprint:
    """As if every example had `max_tokens`."""
    activations = Activations(shape, layers, n_experts, top_k, rank, rule == "train_experts", bytes_per_weight)
    rows = _TAKES if method == "safestart" else 1
    tensors = tensor_bytes(activations, method, max_tokens, rows * micro_batch_size, cards)
    card = math.ceil(tensors * (1 + _ALLOCATOR_SLACK)) + _CONTEXT_BYTES + (cards > 1) * _NCCL_BYTES
    if bytes_per_weight == FLOAT32:
        card += _attention_scores(shape, max_tokens, _pass_tokens(activations, max_tokens, rows * micro_batch_size))
    tokens = rows * examples * max_tokens
    checkpoint = 3 * FLOAT32 * _trained_parameters(activations)
    # The processes load the model in turn, and the first gathers the checkpoint.
    host = max(shape.parameters * bytes_per_weight, checkpoint) + (cards + 1) * (_PROCESS_BYTES + tokens * _TOKEN_BYTES)
    reused = reuses_lower_layers(activations, method) * tokens * shape.hidden * bytes_per_weight
    basis = f"tensors counted at {max_tokens:,} tokens an example, plus {_ALLOCATOR_SLACK:.0%} and the CUDA context"
    return Footprint(card, host, 2 * checkpoint + reused, basis)


def lora_bytes(shape: Shape, rank: int, tokens: int, width: int) -> int:
    """Of plain LoRA, for a pass of `tokens`: the weights, Adam's state, each layer's input and one layer in full."""
    factors = shape.layers * (
        shape.expert_parameters(rank) + 2 * rank * (2 * shape.hidden + shape.queries + shape.keys)
    )
    kept = tokens * width * (shape.layers * shape.hidden + 12 * shape.intermediate + 20 * shape.hidden)
    return math.ceil((width * shape.parameters + 4 * FLOAT32 * factors + kept) * (1 + _ALLOCATOR_SLACK))


def reuses_lower_layers(activations: Activations, method: str) -> bool:
    """SafeStart has one epoch, and gains more by reading each prompt once, unless its experts leave no room for it."""
    return method != "safestart" or activations.recomputes(0)


def tensor_bytes(activations: Activations, method: str, max_tokens: int, rows: int, cards: int) -> int:
    """The peak of the tensors on one card, for micro-batches of so many rows."""
    shape, width = activations.shape, activations.bytes_per_weight
    tokens = _pass_tokens(activations, max_tokens, rows)
    frozen, lower_pass = shape.parameters, 0
    if reuses_lower_layers(activations, method):
        frozen = activations.upper_layers * shape.layer_parameters + shape.embedding_parameters
        lower_pass = width * (shape.parameters + tokens * (3 * shape.intermediate + 8 * shape.hidden))
    if method == "upsafe" and activations.trains_experts and activations.rank is None:
        frozen -= len(activations.layers) * shape.mlp_parameters
    if not activations.trains_experts:
        frozen += _expert_parameters(activations)
    trained = _trained_parameters(activations)
    # Whole matrices are shared out, so a card may have one more than its share.
    shard = min(trained, trained // cards + shape.expert_parameters(activations.rank) // 3)
    weights_gradients_and_moments = FLOAT32 * (2 * trained + 2 * shard)
    return max(lower_pass, width * frozen + weights_gradients_and_moments + activations.peak(tokens))


def _pass_tokens(activations: Activations, max_tokens: int, rows: int) -> int:
    return max(max_tokens, min(rows * max_tokens, activations.limits.pass_tokens))


def _expert_parameters(activations: Activations) -> int:
    count = len(activations.layers) * (activations.n_experts - 1)
    return count * activations.shape.expert_parameters(activations.rank)


def _trained_parameters(activations: Activations) -> int:
    routers = len(activations.layers) * activations.n_experts * activations.shape.hidden
    return routers + activations.trains_experts * _expert_parameters(activations)


def _attention_scores(shape: Shape, max_tokens: int, tokens: int) -> int:
    """A GPU has no fused attention for float32 with grouped keys. Heads are taken to be 64 wide, the usual least."""
    return 3 * FLOAT32 * shape.queries // 64 * tokens * max_tokens
