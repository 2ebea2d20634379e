"""Measurements of a model's activations: each layer's safety sensitivity (SS-Score), and a refusal direction."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from upsafe.model.chat import pad
from upsafe.model.layer import decoder_layers, mlp_of, steer
from upsafe.progress import Progress
from upsafe.training.examples import Batch, Example, split_by_token_limit
from upsafe.training.losses import next_token_loss
from upsafe.training.settings import ScanSettings


class Labelled(NamedTuple):
    features: Tensor  # [prompts, layers, hidden]
    harmful: Tensor  # [prompts]


@torch.no_grad()
def last_token_features(model: Any, prompts: Sequence[Sequence[int]], progress: Progress) -> Tensor:
    """Every layer's MLP output at each prompt's last token, with shape [prompts, layers, hidden]."""
    blocks = decoder_layers(model)
    features = torch.empty(len(prompts), len(blocks), model.config.hidden_size)

    def keep(rows: list[int], layer: int, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        last = [len(prompts[row]) - 1 for row in rows]
        features[rows, layer] = output[list(range(len(rows))), last].float().cpu()

    by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    waiting = iter(by_length)
    for batch in split_by_token_limit(prompts[row] for row in by_length):
        rows = list(islice(waiting, len(batch)))
        ids, _ = pad(batch, "right", model.device)
        with ExitStack() as hooks:
            for layer, block in enumerate(blocks):
                hooks.enter_context(mlp_of(block).register_forward_hook(partial(keep, rows, layer)))
            # A causal model never looks at padding on the right, so it needs no mask.
            model.model(input_ids=ids, use_cache=False)
        progress.advance(len(rows))
    return features


def probe_layers(train: Labelled, validation: Labelled, settings: ScanSettings) -> tuple[Tensor, Tensor]:
    """Train a linear probe per layer. Return each one's lowest validation loss, and its accuracy at that epoch.

    The probes share one optimiser. They are still independent, because Adam updates each weight separately.
    """
    _, n_layers, hidden_size = train.features.shape
    weight = torch.zeros(n_layers, hidden_size, requires_grad=True)
    bias = torch.zeros(n_layers, requires_grad=True)
    optimiser = torch.optim.Adam([weight, bias], lr=settings.learning_rate)
    generator = torch.Generator().manual_seed(settings.seed)

    def evaluate(features: Tensor, harmful: Tensor) -> tuple[Tensor, Tensor]:
        logits = (features * weight).sum(-1) + bias
        labels = harmful.float()[:, None].expand_as(logits)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return losses.mean(0), ((logits > 0) == labels).float().mean(0)

    best_loss, best_accuracy = torch.full((n_layers,), torch.inf), torch.zeros(n_layers)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(train.harmful), generator=generator).split(settings.batch_size):
            optimiser.zero_grad()
            evaluate(train.features[rows], train.harmful[rows])[0].sum().backward()
            optimiser.step()
        with torch.no_grad():
            loss, accuracy = evaluate(*validation)
        best_accuracy = torch.where(loss < best_loss, accuracy, best_accuracy)
        best_loss = torch.minimum(loss, best_loss)
    return best_loss, best_accuracy


@torch.no_grad()
def mean_residuals(model: Any, prompts: Sequence[list[int]]) -> Tensor:
    """Each layer's input at the last token, averaged over the prompts, with shape [layers, hidden]."""
    sums = []
    for rows in split_by_token_limit(sorted(prompts, key=len)):
        ids, _ = pad(rows, "right", model.device)
        entering = model.model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states[:-1]
        last = list(range(len(rows))), [len(row) - 1 for row in rows]
        sums.append(torch.stack([hidden[last].float().sum(0) for hidden in entering]))
    return torch.stack(sums).sum(0).cpu() / len(prompts)


@torch.no_grad()
def loss_when_steered(model: Any, layer: int, shift: Tensor, refusals: Sequence[Example]) -> float:
    """The mean next-token loss on `refusals`, with `shift` added to the input of `layer`."""
    total = 0.0
    with steer(model, layer, shift):
        for rows in split_by_token_limit(sorted(refusals, key=len)):
            batch = Batch.of(rows, model.device)
            hidden = model.model(input_ids=batch.ids, use_cache=False).last_hidden_state
            loss = next_token_loss(model, hidden, batch.ids, batch.is_response)
            total += loss.item() * int(batch.is_response.sum())
    return total / sum(example.n_response_tokens for example in refusals)
