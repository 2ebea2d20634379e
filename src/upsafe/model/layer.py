"""The upcycled layer with its safety experts, and putting it into a model."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from upsafe.model.shape import SMALL_EXPERT_WIDTH, SPARSE

_ADAPTER = "default"


class Route(NamedTuple):
    """For each token, its K experts and their float32 weights. They sum to 1, or are all 0 to leave a token alone."""

    weights: Tensor
    experts: Tensor

    def safety_share(self) -> Tensor:
        return (self.weights * (self.experts > 0)).sum(-1)

    def dense(self, n_experts: int) -> Tensor:
        zeros = self.weights.new_zeros(*self.weights.shape[:-1], n_experts)
        return zeros.scatter(-1, self.experts.long(), self.weights)


def safety_expert(general: nn.Module, rank: int | None) -> nn.Module:
    """A new expert, equal to `general` until trained. With a rank, each matrix W is shared and acts as W + B·A."""
    if rank is None:
        return copy.deepcopy(general)
    from peft import LoraConfig, inject_adapter_in_model

    shell = copy.deepcopy(general, memo={id(parameter): parameter for parameter in general.parameters()})
    return inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"), shell, _ADAPTER)


class SmallExpert(nn.Module):
    """A small MLP that adds to the original block's output. It adds nothing until it is trained."""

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


# Given a layer and its input [rows, positions, hidden], says which experts each token uses. None leaves all alone.
Policy = Callable[["UpcycledMlp", Tensor], Route | None]


class Kernels(Protocol):
    """What a backend may hand a layer to compute with, in place of the reference below."""

    def logits(self, hidden: Tensor, router: Tensor) -> Tensor: ...

    def mix(self, tokens: Tensor, route: Route) -> Tensor: ...


class UpcycledMlp(nn.Module):
    """The original block as expert 0, safety experts made from it, and a router. The block itself is opaque."""

    def __init__(self, general: nn.Module, index: int, hidden_size: int, n_experts: int, rank: int | None) -> None:
        super().__init__()
        self.index = index
        self.general = general
        self.safety = nn.ModuleList(self._new_expert(hidden_size, rank) for _ in range(n_experts - 1))
        self.router = nn.Parameter(torch.zeros(n_experts, hidden_size, device=next(general.parameters()).device))
        self.requires_grad_(False)
        self.policy: Policy | None = None
        self.kernels: Kernels | None = None

    def router_logits(self, hidden: Tensor) -> Tensor:
        if self.kernels:
            return self.kernels.logits(hidden, self.router)
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.router)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.policy is None:
            raise RuntimeError("an upcycled model runs only inside Upcycling.routed(), so that τ is never ignored")
        if (route := self.policy(self, hidden)) is None:
            return cast(Tensor, self.general(hidden))
        return self._routed(hidden, *(part.reshape(hidden.shape[:-1].numel(), -1) for part in route))

    def _new_expert(self, hidden_size: int, rank: int | None) -> nn.Module:
        return safety_expert(self.general, rank)

    def _routed(self, hidden: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        if self.kernels:
            return self.kernels.mix(tokens, Route(weights, experts)).view_as(hidden)
        is_routed = weights.any(-1, keepdim=True)
        if is_routed.all():
            return self._mix(tokens, weights, experts).view_as(hidden)
        # On the whole batch, as in the base model: the rounding of a product depends on its shape.
        original: Tensor = self.general(hidden)
        if not is_routed.any():
            return original
        return torch.where(is_routed, self._mix(tokens, weights, experts), original.flatten(0, -2)).view_as(hidden)

    def _mix(self, tokens: Tensor, weights: Tensor, experts: Tensor, first: int = 0) -> Tensor:
        mixed = torch.zeros_like(tokens, dtype=torch.float32)
        for number, expert in enumerate([self.general, *self.safety][first:], first):
            rows, slots = torch.where((experts == number) & (weights != 0))
            if len(rows):
                mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed.to(tokens.dtype)


class UpcycledSparseBlock(UpcycledMlp):
    """For a block that is a mixture of experts already. It still sees every token, and the experts add to it."""

    def _new_expert(self, hidden_size: int, rank: int | None) -> nn.Module:
        if rank is None:
            raise ValueError("a sparse block takes only experts with a rank")
        return SmallExpert(hidden_size, rank, next(self.general.parameters()))

    def _routed(self, hidden: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        added = self._mix(hidden.flatten(0, -2), weights, experts, first=1)
        return cast(Tensor, self.general(hidden)) + added.view_as(hidden)


def decoder_layers(model: Any) -> Any:
    return model.model.layers


def mlp_name(block: nn.Module) -> str:
    return "block_sparse_moe" if hasattr(block, "block_sparse_moe") else "mlp"


def mlp_of(block: nn.Module) -> nn.Module:
    return block.get_submodule(mlp_name(block))


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    """What the model's own forward pass makes of its last hidden states, in float32. Granite scales its logits."""
    logits: Tensor = model.lm_head(hidden)
    return (logits / scale if (scale := getattr(model.config, "logits_scaling", None)) else logits).float()


@contextmanager
def mlp_inputs(model: Any, layer: int, keep: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Collects what `keep` makes of a layer's MLP input, in each forward pass."""
    kept: list[Tensor] = []
    mlp = mlp_of(decoder_layers(model)[layer])
    with mlp.register_forward_pre_hook(lambda _, inputs: kept.append(keep(inputs[0]))):
        yield kept


class _ReachedError(Exception):
    """Ends a forward pass whose higher layers nobody reads."""


@torch.no_grad()
def input_of(module: nn.Module, forward: Callable[..., object], **inputs: Any) -> Tensor:
    """Runs `forward` only until it reaches the module."""
    reached: list[Tensor] = []

    def stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        reached.append(arguments[0])
        raise _ReachedError

    with module.register_forward_pre_hook(stop), suppress(_ReachedError):
        forward(**inputs)
    return reached[0]


def mlp_input(model: Any, layer: int, ids: Tensor) -> Tensor:
    """A layer's MLP input for rows that are padded on the right. Nothing above it is computed."""
    return input_of(mlp_of(decoder_layers(model)[layer]), model.model, input_ids=ids, use_cache=False)


def steer(model: Any, layer: int, shift: Tensor) -> RemovableHandle:
    """Adds `shift` to every token's residual stream where it enters a layer."""
    shift = shift.to(model.device, model.dtype)
    block: nn.Module = decoder_layers(model)[layer]
    return block.register_forward_pre_hook(lambda _, inputs: (inputs[0] + shift, *inputs[1:]))


class Upcycling:
    """Upcycles some layers of a model in place, and is the handle on what that added."""

    def __init__(self, model: Any, layers: Sequence[int], n_experts: int, rank: int | None = None) -> None:
        self.layers: list[UpcycledMlp] = []
        self._rank = rank
        upcycled = UpcycledSparseBlock if model.config.model_type in SPARSE else UpcycledMlp
        for index in sorted(layers):
            block = decoder_layers(model)[index]
            self.layers.append(upcycled(mlp_of(block), index, model.config.hidden_size, n_experts, rank))
            setattr(block, mlp_name(block), self.layers[-1])

    @contextmanager
    def routed(self, policy: Policy) -> Iterator[None]:
        try:
            for layer in self.layers:
                layer.policy = policy
            yield
        finally:
            for layer in self.layers:
                layer.policy = None

    @contextmanager
    def in_pytorch(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Kernels have no gradient, and have taken the layers' experts. This gives those back for a while."""
        handed = {layer: (layer.kernels, layer.safety) for layer in self.layers if layer.kernels}
        try:
            for layer in handed:
                experts = (safety_expert(layer.general, self._rank) for _ in layer.router[1:])
                layer.kernels, layer.safety = None, nn.ModuleList(experts).requires_grad_(False)
            if handed:
                self.load(weights)
            yield
        finally:
            for layer, own in handed.items():
                layer.kernels, layer.safety = own

    def initialise(self, seed: int) -> None:
        """Draw the routers, and the first factors of each small or low-rank expert, from the seed alone."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:
            layer.router.data.copy_(nn.init.xavier_normal_(torch.empty(layer.router.shape), generator=generator))
        for name, factor in self.experts().items():
            if is_drawn(name):
                bound = factor.shape[1] ** -0.5
                factor.data.copy_(torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))

    def routers(self) -> dict[str, nn.Parameter]:
        return {f"layers.{layer.index}.router": layer.router for layer in self.layers}

    def experts(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for layer in self.layers
            for name, parameter in own_parameters(layer.safety, layer.general, f"layers.{layer.index}.safety").items()
        }

    def added(self) -> dict[str, nn.Parameter]:
        """The names are those in a bundle's weights file."""
        return self.experts() | self.routers()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.added().items():
            parameter.data.copy_(weights[name])
