"""A safety expert is a full copy of the original block, or that block itself with a low-rank update."""

import copy

from torch import nn

_ADAPTER = "default"


def safety_expert(general: nn.Module, rank: int | None) -> nn.Module:
    """It equals `general` until it is trained. With a rank, each matrix W acts as W + B·A, and W is not copied."""
    if rank is None:
        return copy.deepcopy(general)
    from peft import LoraConfig, inject_adapter_in_model

    shell = copy.deepcopy(general, memo={id(parameter): parameter for parameter in general.parameters()})
    return inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"), shell, _ADAPTER)


def own_parameters(experts: nn.Module, general: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    """What the experts do not share with the original block, under the names that peft would save."""
    shared = set(map(id, general.parameters()))
    return {
        name.replace(f".{_ADAPTER}.", "."): parameter
        for name, parameter in experts.named_parameters(prefix)
        if id(parameter) not in shared
    }
