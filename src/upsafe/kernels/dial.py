"""Putting a bundle into a transformers model. Triton is imported only if its kernels are used."""

from typing import Any

from upsafe.kernels.shape import has_routing_kernel, supports_expert_kernels
from upsafe.model.bundle import Bundle
from upsafe.model.layer import Upcycling
from upsafe.model.routing import PolicyFactory
from upsafe.model.runtime import Runtime


def with_dial(model: Any, bundle: Bundle, runtime: Runtime) -> tuple[Upcycling, PolicyFactory]:
    """On a GPU the dial computes with its Triton kernels. On a CPU, or if it has none, it uses PyTorch."""
    weights, routing, kernel = bundle.weights(), bundle.routing, None
    upcycling = bundle.apply_to(model, weights)
    if runtime.uses_kernels and has_routing_kernel(routing.method):
        from upsafe.kernels.experts import hand_kernels_to
        from upsafe.kernels.router import router_class

        kernel = router_class(routing.method).kernel
        for layer in upcycling.layers if supports_expert_kernels(model.config) else ():
            hand_kernels_to(layer, routes_all=routing.routes_every_token)
    return upcycling, routing.policies(weights, bundle.layers, runtime.device, kernel)
