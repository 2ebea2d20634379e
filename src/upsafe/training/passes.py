"""Forward passes for training, within a bound on memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from upsafe.errors import UserError
from upsafe.model.chat import pad
from upsafe.model.layer import Policy, Route, UpcycledMlp, Upcycling, decoder_layers, input_of
from upsafe.model.routing import top_k
from upsafe.progress import Progress
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import Batch, Example, split_by_token_limit
from upsafe.training.losses import next_token_loss
from upsafe.training.memory import Activations


class LowerLayers:
    """A disk cache of the frozen lower layers' output: each example's input to the lowest upcycled MLP's norm."""

    def __init__(self, model: Any, file: BinaryIO, sequences: Sequence[tuple[int, ...]]) -> None:
        self._file, self._width, self._dtype = file, model.config.hidden_size, model.dtype
        sizes = (len(tokens) * self._width * self._dtype.itemsize for tokens in sequences)
        self._offsets = dict(zip(sequences, accumulate(sizes, initial=0), strict=False))

    @classmethod
    def replace_in(
        cls, model: Any, layer: int, examples: Sequence[Example], file: BinaryIO, group: ProcessGroup, label: str
    ) -> Self:
        """Fill the cache, which all ranks share, and remove those layers. The model then takes `hidden` as input."""
        sequences = sorted(dict.fromkeys(tuple(example.tokens) for example in examples), key=len)
        lower, blocks = cls(model, file, sequences), decoder_layers(model)
        # Gemma has a norm of the attention's output too, under the name that others give the MLP's.
        block = blocks[layer]
        norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
        # The passes are the same for any number of ranks, and so is their rounding.
        passes = group.shard(split_by_token_limit(sequences))
        progress = Progress(f"{label}: lower layers", len(passes), "passes")
        for rows in passes:
            ids, _ = pad(rows, "right", model.device)
            hidden = input_of(norm, model.model, input_ids=ids, use_cache=False)
            for tokens, row in zip(rows, hidden.cpu(), strict=True):
                lower._write(tokens, row[: len(tokens)])
            if group.is_main:
                progress.advance()
        group.barrier()
        # Granite would scale what it is given as embeddings.
        model.model.embed_tokens, model.model.embedding_multiplier = None, 1
        for index in range(layer):
            blocks[index] = _Skipped()
        block.input_layernorm, block.self_attn = _Skipped(), _NoAttention()
        if norm is not block.post_attention_layernorm:
            block.post_attention_layernorm = _Skipped()
        torch.cuda.empty_cache()
        return lower

    def hidden(self, examples: Sequence[Example]) -> Tensor:
        """Padded on the right. Read, not mapped, so that the file never counts as this process's memory."""
        hidden = torch.zeros(len(examples), max(map(len, examples)), self._width, dtype=self._dtype)
        for example, row in zip(examples, hidden, strict=True):
            self._file.seek(self._offsets[tuple(example.tokens)])
            self._file.readinto(_bytes_of(row[: len(example)]))  # type: ignore[attr-defined]
        return hidden

    def _write(self, tokens: tuple[int, ...], hidden: Tensor) -> None:
        try:
            self._file.seek(self._offsets[tokens])
            self._file.write(_bytes_of(hidden))
            self._file.flush()
        except OSError as error:
            folder = Path(self._file.name).parent
            raise UserError(f"cannot keep the lower layers' output in {folder}: {error.strerror}") from error


def shared_scratch(path: Path, group: ProcessGroup) -> BinaryIO:
    """A file that is unlinked once every rank has opened it, so that its space is freed even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    file = path.open("r+b")
    group.barrier()
    if group.is_main:
        path.unlink()
    return file


def run_routers(model: Any, upcycling: Upcycling, **inputs: Any) -> None:
    """Run the model without gradients, only until the policy has seen every upcycled layer."""
    input_of([*decoder_layers(model), model.model.norm][upcycling.layers[-1].index + 1], model.model, **inputs)


class _Skipped(nn.Module):
    """It keeps a layer's place, since transformers picks each layer's mask by its number."""

    def forward(self, hidden: Tensor, **_: object) -> Tensor:
        return hidden


class _NoAttention(nn.Module):
    def forward(self, **_: object) -> tuple[Tensor, None]:
        return torch.zeros(()), None


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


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
        """Split the examples into one batch for each forward pass."""
        return [
            Batch.of(rows, self.device) for rows in split_by_token_limit(examples, self.activations.limits.pass_tokens)
        ]

    @contextmanager
    def routed(self, policy: Policy) -> Iterator[None]:
        # Autocast's cache would hold a copy of every expert, even under gradient checkpointing.
        is_mixed = self.model.lm_head.weight.dtype == torch.bfloat16
        with torch.autocast(self.device.type, torch.bfloat16, is_mixed, False), self.upcycling.routed(policy):
            yield

    def route(self, batch: Batch, policy: Policy) -> None:
        with self.routed(policy):
            run_routers(self.model, self.upcycling, **self._inputs(batch))

    def loss(self, batch: Batch, policy: "RecordingPolicy") -> Tensor:
        """The next-token loss."""
        is_large = self.activations.recomputes(batch.ids.numel())
        with self.routed(policy), self._recomputing(policy) if is_large else nullcontext():
            hidden = self.model.model(**self._inputs(batch)).last_hidden_state
        return self.loss_from(hidden, batch)

    def loss_from(self, hidden: Tensor, batch: Batch) -> Tensor:
        tokens_at_once = max(1, self.activations.limits.logits // self.activations.shape.vocabulary)
        return next_token_loss(self.model, hidden, batch.ids, batch.is_response, tokens_at_once)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        # No mask: a causal model never looks at padding on the right, and a mask would cost length² memory.
        if self.lower is None:
            return {"input_ids": batch.ids, "use_cache": False}
        return {"inputs_embeds": self.lower.hidden(batch.examples).to(self.device), "use_cache": False}

    def _recomputing(self, policy: "RecordingPolicy") -> AbstractContextManager[None]:
        """Gradient checkpointing for the layers, and again for the experts inside each layer.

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


class RecordingPolicy(ABC):
    """Keeps each layer's logits and route, for the losses."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []
        self.routes: list[Route] = []

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route:
        logits, route = self.decide(layer, hidden)
        self.logits.append(logits)
        self.routes.append(route)
        return route

    def without_records(self) -> Policy:
        return lambda layer, hidden: self.decide(layer, hidden)[1]

    @abstractmethod
    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        """The logits, and the route that follows from them."""


class TrainingPolicy(RecordingPolicy):
    """The plain top K, with no temperature."""

    def __init__(self, top_k: int, mask_general: bool = False) -> None:
        super().__init__()
        self._top_k, self._mask_general = top_k, mask_general

    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        logits = layer.router_logits(hidden)
        if self._mask_general:
            logits = without_general(logits)
        return logits, top_k(logits, self._top_k)


def without_general(logits: Tensor) -> Tensor:
    masked = logits.clone()
    masked[..., 0] = float("-inf")
    return masked
