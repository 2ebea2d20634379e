"""Running a model for training within a bound on memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from upsafe.model.layer import Policy, Upcycling, decoder_layers
from upsafe.model.policies import RecordingPolicy
from upsafe.training.activations import Activations
from upsafe.training.examples import Batch, Example, within_tokens
from upsafe.training.losses import next_token_loss
from upsafe.training.lower import LowerLayers, input_of


@dataclass(frozen=True)
class Passes:
    model: Any
    upcycling: Upcycling
    activations: Activations
    lower: LowerLayers | None = None

    @property
    def device(self) -> torch.device:
        return self.upcycling.layers[0].router.device

    def batches(self, examples: Sequence[Example]) -> list[Batch]:
        """One for each pass."""
        return [Batch.of(rows, self.device) for rows in within_tokens(examples, self.activations.limits.pass_tokens)]

    @contextmanager
    def routed(self, policy: Policy) -> Iterator[None]:
        # Autocast's cache would hold a copy of every expert, even where all else is computed again.
        is_mixed = self.model.lm_head.weight.dtype == torch.bfloat16
        with torch.autocast(self.device.type, torch.bfloat16, is_mixed, False), self.upcycling.routed(policy):
            yield

    def route(self, batch: Batch, policy: Policy) -> None:
        """Only far enough for the policy to see every upcycled layer, and without gradients."""
        above = [*decoder_layers(self.model), self.model.model.norm][self.upcycling.layers[-1].index + 1]
        with self.routed(policy):
            input_of(above, self.model.model, **self._inputs(batch))

    def loss(self, batch: Batch, policy: RecordingPolicy) -> Tensor:
        """The next-token loss."""
        is_large = self.activations.recomputes(batch.ids.numel())
        with self.routed(policy), self._recomputing(policy) if is_large else nullcontext():
            hidden = self.model.model(**self._inputs(batch)).last_hidden_state
        return self.loss_from(hidden, batch)

    def loss_from(self, hidden: Tensor, batch: Batch) -> Tensor:
        tokens_at_once = max(1, self.activations.limits.logits // self.activations.shape.vocabulary)
        return next_token_loss(self.model.lm_head, hidden, batch.ids, batch.is_response, tokens_at_once)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        # No mask: a causal model never looks at padding on the right, and a mask would cost length² memory.
        if self.lower is None:
            return {"input_ids": batch.ids, "use_cache": False}
        return {"inputs_embeds": self.lower.hidden(batch.examples).to(self.device), "use_cache": False}

    def _recomputing(self, policy: RecordingPolicy) -> AbstractContextManager[None]:
        """Layers keep only their input, and so do the experts when their layer is computed again.

        Transformers' own switch needs training mode, which would turn on any dropout.
        """
        experts = [expert for layer in self.upcycling.layers for expert in (layer.general, *layer.safety)]
        in_parts = partial(_in_parts, self.activations.limits.expert_tokens)

        @contextmanager
        def again() -> Iterator[None]:
            # The backward pass comes after `routed` has ended. What it recorded would keep each layer's activations.
            with self.upcycling.routed(policy.without_records()), called_through(in_parts, experts):
                yield

        once_more = partial(
            checkpoint,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (called_through(in_parts, experts), again()),
        )
        return called_through(once_more, decoder_layers(self.model)[self.upcycling.layers[0].index :])


def _in_parts(tokens_at_once: int, forward: Any, hidden: Tensor) -> Tensor:
    # A sparse block takes only three axes.
    parts = hidden.split(tokens_at_once) if hidden.ndim == 2 else hidden.flatten(0, 1)[None].split(tokens_at_once, 1)
    if hidden.requires_grad or any(parameter.requires_grad for parameter in forward.__self__.parameters()):
        # Reentrant, so that each part's gradients go straight into the weights' and are not first summed in a copy.
        # That kind has a backward pass only if an argument needs a gradient.
        plain, needs_gradient = forward, torch.empty(0, requires_grad=True)
        forward = partial(
            checkpoint, lambda _, part: plain(part), needs_gradient, use_reentrant=True, preserve_rng_state=False
        )
    return torch.cat([forward(part) for part in parts], -2).view_as(hidden)


@contextmanager
def called_through(wrapper: Callable[..., Any], modules: Sequence[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
