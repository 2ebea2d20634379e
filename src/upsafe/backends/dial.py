"""Putting a bundle into a transformers model for generation: on a GPU with the kernels, and else the references."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from upsafe.dials.safestart import routing as safestart
from upsafe.dials.safestart.routing import WindowRule
from upsafe.kernels.shape import has_kernels
from upsafe.model import routing
from upsafe.model.bundle import Bundle
from upsafe.model.layer import Upcycling
from upsafe.model.policies import DialPolicy, SafeStartPolicy
from upsafe.model.runtime import Runtime


def upcycled(model: Any, bundle: Bundle, runtime: Runtime) -> Upcycling:
    upcycling = bundle.apply_to(model)
    if runtime.uses_kernels:
        from upsafe.kernels.experts import hand_kernels_to

        for layer in upcycling.layers if has_kernels(model.config) else ():
            hand_kernels_to(layer, routes_all=not isinstance(bundle.routing, WindowRule))
    return upcycling


def policies(bundle: Bundle, runtime: Runtime) -> Callable[[Tensor, int], DialPolicy | SafeStartPolicy]:
    """Makes the policy for a batch, from its rows' τ and the column of their last prompt token."""
    by_temperature: routing.RouteFunction = routing.route
    by_window: safestart.RouteFunction = safestart.route
    if runtime.uses_kernels:
        from upsafe.dials.safestart.kernel import route as by_window
        from upsafe.dials.upsafe.kernel import route as by_temperature
    rule = bundle.routing
    if isinstance(rule, WindowRule):
        return partial(SafeStartPolicy, rule, *bundle.gate(runtime.device), route=by_window)
    return lambda tau, _: DialPolicy(rule, tau, by_temperature)
