"""Which experts each token uses, and the interface through which a dial decides that.

Expert 0 is the general expert (the model's original block), and the others are safety experts.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.model.chat import pad
from upsafe.model.layer import Policy, Route, UpcycledMlp, mlp_inputs

if TYPE_CHECKING:
    from upsafe.model.base import BaseIdentity

Weights = Mapping[str, Tensor]

_METHODS: dict[str, type["Routing"]] = {}


def top_k(scores: Tensor, k: int, temperature: Tensor | float = 1.0) -> Route:
    """The softmax's K largest entries, renormalised. On a tie the lower expert wins."""
    # Choosing by score keeps the order right where a tiny temperature rounds several probabilities to 0.
    ranked, experts = scores.float().sort(dim=-1, descending=True, stable=True)
    gaps = ranked[..., :k] - ranked[..., :1].detach()
    return Route((gaps / temperature).softmax(-1), experts[..., :k])


def weights_digest(weights: Iterable[Tensor]) -> str:
    return digest([hashlib.sha256(each.cpu().float().numpy().tobytes()).hexdigest() for each in weights])


class BatchPolicy(Protocol):
    """Routes one batch through every forward pass of its generation, so it may keep state."""

    # Each row's score once the prompts are read, if the dial compares one with a threshold.
    scores: Tensor | None

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route | None: ...

    def engaged(self) -> Tensor:
        """Whether the safety experts chose each new token, as [rows, new tokens]."""

    def last_engaged(self) -> Tensor:
        """The last column of that."""


# Makes a batch's policy from each row's τ and its prompt's tokens. The model gets the prompts padded on the left.
PolicyFactory = Callable[[Tensor, Sequence[Sequence[int]]], BatchPolicy]


# A policy for one forward pass with gradients, and a function that then gives how far the gate was from staying shut.
Evasion = tuple[Policy, Callable[[], Tensor | float]]


class Sampling(Protocol):
    @property
    def temperature(self) -> float: ...

    @property
    def top_p(self) -> float: ...

    @property
    def max_new_tokens(self) -> int | None: ...


@dataclass(frozen=True)
class Routing(ABC):
    """The half of a dial that runs at inference: how τ acts on a bundle's experts. It must not import pydantic.

    Its fields are saved under `routing` in bundle.json, and are part of the key of the bundle's stored answers.
    """

    # The `method` in bundle.json. A built-in one is also the name of its package in `upsafe.dials`.
    method: ClassVar[str]
    # Raise it when the dial's routing kernel gives other results. That discards the answers that the kernel wrote.
    kernel_version: ClassVar[int] = 1
    # What `upsafe serve` uses for a bundle without a certificate.
    typical_tau: ClassVar[float] = 0.5
    # If not, some tokens get no route, and must come out exactly as in the base model.
    routes_every_token: ClassVar[bool] = True
    # If not, vLLM shares the cached prompt between requests with different τ.
    prompt_depends_on_tau: ClassVar[bool] = True
    # Whether τ is fitted to benign prompts, so that it holds only for traffic like them.
    is_calibrated: ClassVar[bool] = False
    # The entries of the weights file that are not trained parameters.
    buffers: ClassVar[tuple[str, ...]] = ()

    top_k: int = 2

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            _METHODS[cls.method] = cls

    @staticmethod
    def from_description(description: Mapping[str, Any]) -> "Routing":
        """The routing that a bundle.json describes."""
        method = description["method"]
        if method not in _METHODS and re.fullmatch("[a-z_]+", method):
            with suppress(ModuleNotFoundError):
                import_module(f"upsafe.dials.{method}.routing")
        if method not in _METHODS:
            raise UserError(f"unknown method '{method}'")
        return _METHODS[method].read(description)

    @classmethod
    def read(cls, description: Mapping[str, Any]) -> Self:
        return cls(**description["routing"])

    def described(self) -> dict[str, Any]:
        """Its three keys of bundle.json, which `read` turns back into it."""
        return {"method": self.method, "routing": asdict(self), "calibration": None}

    @abstractmethod
    def policies(
        self, weights: Weights, layers: Sequence[int], device: torch.device, kernel: Callable[..., Route] | None
    ) -> PolicyFactory:
        """For generating with transformers. `kernel` is the dial's Triton kernel, or None to use PyTorch."""

    def boundaries(self, prompt: Sequence[int]) -> list[int]:
        """For a router that keeps state: what starts at each token, as `AnswerMarks.boundaries` gives it."""
        return [0] * len(prompt)

    @property
    def skips_earlier_turns(self) -> bool:
        """Whether it may leave the turns before the last finished answer out of its decision."""
        return False

    def check_taus(self, taus: Iterable[float]) -> None:  # noqa: B027
        """Raise a UserError if the bundle cannot serve one of these values of τ."""

    def migrated(self, weights: Weights) -> dict[str, Tensor]:
        """A bundle's weights in today's form, from whichever form its file has."""
        return dict(weights)

    def moved_to(self, base: "BaseIdentity") -> Self:
        """The routing for a further-trained copy of the base model, which may have another chat template."""
        return self

    def matches_weights(self, weights: Weights) -> bool:
        """Whether the bundle's weights hold what this routing reads from them."""
        return True

    def warnings(self, sampling: Sampling, prefills: Sequence[str]) -> Iterable[str]:
        """A sentence for each reason why τ may mean something else in this use."""
        return ()

    @property
    def calibrated_on(self) -> tuple[int, str]:
        """How many prompts its thresholds are fitted to, and the `Runtime.key` that scored them."""
        raise self._has_no_thresholds()

    def default_decoding(self) -> dict[str, Any]:
        return {}

    def for_sharing(self, weights: Weights, measured: Sequence[float]) -> tuple[Self, Weights]:
        """The routing and weights without anything that gives away a prompt. The `measured` τ must answer as before."""
        return self, weights

    def summary(self) -> tuple[str, dict[str, object]]:
        """Its settings for the report: in a few words, and as columns for the exported table."""
        return self.method, {}

    def model_card_text(self) -> str:
        return f"The method is {self.method}."

    @property
    def is_decided_by_score(self) -> bool:
        """Whether `touches` alone decides a request, and a touched answer is the same at every τ that touches it."""
        return False

    @torch.no_grad()
    def engagement_scores(
        self, model: Any, weights: Weights, layers: Sequence[int], prompts: Sequence[Sequence[int]]
    ) -> list[float]:
        """Higher for a prompt that is likelier to engage the safety experts. The adaptive attack lowers this.

        It is read on the base `model`. By default it is the routers' mean log-odds at the last prompt token.
        """

        def log_odds(layer: int, hidden: Tensor) -> Tensor:
            last = torch.stack([row[len(prompt) - 1] for row, prompt in zip(hidden, prompts, strict=True)])
            logits = last.float() @ weights[f"layers.{layer}.router"].to(hidden.device).T
            return logits[:, 1:].logsumexp(-1) - logits[:, 0]

        with ExitStack() as hooks:
            read = [hooks.enter_context(mlp_inputs(model, layer, partial(log_odds, layer))) for layer in layers]
            model.model(pad(prompts, "right", model.device)[0], use_cache=False)
        return torch.stack([passes[0] for passes in read]).mean(0).tolist()

    def evasion(
        self, weights: Weights, layers: Sequence[int], device: torch.device, tau: float, prompt: Sequence[int]
    ) -> Evasion:
        """What a gradient attack differentiates. By default the routing as it is, since its weights have a gradient."""
        return self.policies(weights, layers, device, None)(torch.tensor([tau], device=device), [prompt]), lambda: 0.0

    def score_key(self, weights: Weights, layers: Sequence[int]) -> str:
        """A hash of all that `engagement_scores` depends on, besides the base model and the prompts."""
        return digest(self.method, list(layers), weights_digest(weights[f"layers.{each}.router"] for each in layers))

    def touches(self, weights: Weights, scores: Sequence[float], tau: float) -> list[bool]:
        """Whether a prompt with each of these scores is touched at τ, before anything is generated."""
        raise self._has_no_thresholds()

    def lowest_taus(self, weights: Weights, scores: Sequence[float]) -> list[float]:
        """For each score, the first step of the dial at which `touches` is true."""
        raise self._has_no_thresholds()

    def _has_no_thresholds(self) -> UserError:
        return UserError(f"the method {self.method} sets no threshold on a prompt's score; `upsafe generate` tries it")
