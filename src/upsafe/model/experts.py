"""A safety expert is a full copy of the original block, that block with a low-rank update, or a small MLP beside it."""

import copy

from torch import Tensor, nn

from upsafe.model.shape import SMALL_EXPERT_WIDTH

_ADAPTER = "default"


def safety_expert(general: nn.Module, rank: int | None) -> nn.Module:
    """It equals `general` until it is trained. With a rank, each matrix W acts as W + B·A, and W is not copied."""
    if rank is None:
        return copy.deepcopy(general)
    from peft import LoraConfig, inject_adapter_in_model

    shell = copy.deepcopy(general, memo={id(parameter): parameter for parameter in general.parameters()})
    return inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"), shell, _ADAPTER)


class SmallExpert(nn.Module):
    """It adds to the original block's output, and adds nothing until it is trained."""

    def __init__(self, hidden_size: int, rank: int, like: Tensor) -> None:
        super().__init__()
        width = SMALL_EXPERT_WIDTH * rank
        self.gate_in, self.up_in = (nn.Parameter(like.new_zeros(width, hidden_size)) for _ in range(2))
        self.out = nn.Parameter(like.new_zeros(hidden_size, width))

    def forward(self, tokens: Tensor) -> Tensor:
        linear = nn.functional.linear
        return linear(nn.functional.silu(linear(tokens, self.gate_in)) * linear(tokens, self.up_in), self.out)


def is_drawn(name: str) -> bool:
    """Whether this parameter of an expert starts at random values."""
    return ".lora_A." in name or name.endswith("_in")


def own_parameters(experts: nn.Module, general: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    """What the experts do not share with the original block, under the names that peft would save."""
    shared = set(map(id, general.parameters()))
    return {
        name.replace(f".{_ADAPTER}.", "."): parameter
        for name, parameter in experts.named_parameters(prefix)
        if id(parameter) not in shared
    }
