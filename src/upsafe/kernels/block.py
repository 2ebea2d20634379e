"""What the experts need of the original MLP, whoever owns it: transformers or vLLM."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn


class Block(Protocol):
    """Together the two are the original MLP, bit for bit. Activations and outputs are new and contiguous."""

    def up(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gate projection, the up projection, and the activations that they give."""

    def down(self, activations: Tensor) -> Tensor: ...


class Share(NamedTuple):
    """One tensor-parallel rank's part of the MLP's inner axis, cut as vLLM cuts the base matrices."""

    rank: int
    ranks: int

    def of(self, tensor: Tensor, inner_axis: int) -> Tensor:
        return tensor.chunk(self.ranks, inner_axis)[self.rank]


WHOLE = Share(0, 1)


def constant(tensor: Tensor) -> Tensor:
    """A buffer that vLLM's loader does not look for in the base model's files."""
    return nn.Buffer(tensor.contiguous(), persistent=False)
