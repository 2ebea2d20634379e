"""How much memory a training pass takes, and the limits that bound it. Importing this needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from upsafe.model.shape import Shape

FLOAT32 = 4


@dataclass(frozen=True)
class Limits:
    """They trade time for memory, and change no result but by rounding."""

    # Padding included. A longer example has a pass to itself.
    pass_tokens: int = 10_240
    # A pass that would keep more than this for its backward pass computes it again instead.
    kept_bytes: int = 3 * 10**9
    logits: int = 2**26
    # Of an expert that is computed again.
    expert_tokens: int = 2048


LIMITS = Limits()


@dataclass(frozen=True)
class Activations:
    """Only the layers from the lowest upcycled one up have a backward pass."""

    shape: Shape
    layers: Sequence[int]
    n_experts: int
    top_k: int
    rank: int | None
    trains_experts: bool
    bytes_per_weight: int
    limits: Limits = LIMITS

    @property
    def upper_layers(self) -> int:
        return self.shape.layers - min(self.layers)

    def recomputes(self, tokens: int) -> bool:
        return self._kept(tokens) > self.limits.kept_bytes

    def peak(self, tokens: int) -> int:
        """The most that a pass of up to this many tokens holds at once."""
        logits = 3 * FLOAT32 * min(self.limits.logits, tokens * self.shape.vocabulary)
        plain = min(self._kept(tokens), self.limits.kept_bytes) + max(logits, self._one_gradient)
        if not self.recomputes(tokens):
            return plain
        # One layer at a time is computed again, and within it a part of one expert. Gradients join an MLP's own.
        part = min(tokens, self.limits.expert_tokens) * (self._expert + 2 * self._intermediate)
        mixing = tokens * (self._mixing + FLOAT32 * self.shape.hidden + 2 * self._hidden)
        upcycled = mixing + part + self._one_cast + self._one_gradient
        layer = tokens * self._attention + max(upcycled, tokens * 6 * self._intermediate)
        head = tokens * 3 * FLOAT32 * self.shape.hidden + logits
        return max(plain, tokens * self.upper_layers * self._hidden + max(head, layer))

    def _kept(self, tokens: int) -> int:
        frozen = self.upper_layers * (self._attention + 3 * self._intermediate)
        upcycled = len(self.layers) * (self._mixing + self.top_k * self._expert)
        return tokens * (frozen + upcycled) + len(self.layers) * (self.n_experts - 1) * self._one_cast

    # From here to `_expert`, bytes a token.
    @property
    def _hidden(self) -> int:
        return self.shape.hidden * self.bytes_per_weight

    @property
    def _intermediate(self) -> int:
        return self.shape.intermediate * self.bytes_per_weight

    @property
    def _attention(self) -> int:
        """With both norms. Under a mask, keys and values are as wide as the queries."""
        return 2 * FLOAT32 * self.shape.hidden + 4 * self.shape.queries * self.bytes_per_weight

    @property
    def _mixing(self) -> int:
        return FLOAT32 * self.shape.hidden + self.top_k * (2 * self._hidden + FLOAT32 * self.shape.hidden)

    @property
    def _expert(self) -> int:
        # Peft copies the input of each update, by way of float32.
        return 4 * self._intermediate + (0 if self.rank is None else 2 * self._hidden + self._intermediate)

    @property
    def _one_cast(self) -> int:
        """Autocast's copy of an expert's float32 weights."""
        is_cast = self.trains_experts and self.bytes_per_weight < FLOAT32
        return is_cast * self.shape.expert_parameters(self.rank) * self.bytes_per_weight

    @property
    def _one_gradient(self) -> int:
        """That of one of an expert's three matrices, on its way to the sum."""
        return self.trains_experts * self.shape.expert_parameters(self.rank) // 3 * (FLOAT32 + self.bytes_per_weight)
