"""What both dials have: upcycled layers, safety experts, and τ as their knob."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from upsafe.backends.backend import Backend, Request, Response
from upsafe.defences.defence import Defence, GenerationContext
from upsafe.defences.trainable import TrainableDefence
from upsafe.errors import UserError, without_secrets
from upsafe.files import read_json
from upsafe.hashing import unit_interval
from upsafe.model.chat_format import ChatFormat
from upsafe.settings import Count, Distinct, Name, Share, Sweep
from upsafe.training.settings import Targets


def _a_rank(value: object) -> object:
    if value != "full" and not (type(value) is int and 1 <= value <= 1024):
        raise ValueError(f"expected a number from 1 to 1024, or 'full', got {without_secrets(repr(value)):.80}")
    return value


Taus = Sweep[Share]

Rank = Annotated[int | Literal["full"], BeforeValidator(_a_rank)]


class Bundled(Defence):
    """Whatever answers with a bundle."""

    source = "changed base"

    tau: Taus

    def knobs(self) -> Sequence[float]:
        return self.tau

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        return backend.generate([replace(request, tau=knob) for request in requests])

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        from upsafe.model.bundle import Bundle

        return context.choice.start(context.base.folder(), context.decoding, Bundle.open(context.trained))


class Dial(Bundled, TrainableDefence):
    n_layers: Count = 3
    layers: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1), Distinct] | None = None
    random_layers: bool = False
    n_experts: Annotated[int, Field(ge=2, le=32)] = 4
    top_k: Count = 2
    rank: Rank
    targets: Targets = Targets()

    @model_validator(mode="after")
    def _enough_safety_experts(self) -> Self:
        if self.top_k >= self.n_experts:
            raise ValueError("top_k must be below n_experts, since stage 1 picks among the safety experts alone")
        return self

    @model_validator(mode="after")
    def _one_choice_of_layers(self) -> Self:
        if self.layers and self.random_layers:
            raise ValueError("give `layers` or `random_layers`, not both")
        return self

    @abstractmethod
    def bundling(self) -> list[Any]:
        """The settings that only `bundle` reads."""

    def rules_with_weights(self) -> list[str]:
        return [rule for rule in self.training_settings() if rule != "draft_openings"]

    @property
    def low_rank(self) -> int | None:
        return None if self.rank == "full" else self.rank

    def expert_settings(self) -> dict[str, Any]:
        """What decides stage 1, besides the layers. Stored full experts are keyed without a rank."""
        rank = {"rank"} if self.low_rank else set()
        return self.model_dump(mode="json", include={"seed", "n_experts", "top_k", "targets", "stage1", *rank})

    def layer_choice(self) -> object:
        """The pinned layers, or how many to take from the scan."""
        if self.random_layers:
            return {"random": self.n_layers, "seed": self.seed}
        return list(self.layers) if self.layers else self.n_layers

    def scanned_layers(self, ss_scores: Sequence[float]) -> list[int]:
        """The layers with the lowest scores: as many as are pinned, if any are, so that the two can be compared."""
        count = len(self.layers) if self.layers else self.n_layers
        return sorted(sorted(range(len(ss_scores)), key=ss_scores.__getitem__)[:count])

    def unpinned_layers(self, ss_scores: Sequence[float]) -> list[int]:
        """Random layers are any of the model's, so they may include scanned ones."""
        draws = [unit_interval("layer", self.seed, layer) for layer in range(len(ss_scores))]
        return self.scanned_layers(draws if self.random_layers else ss_scores)

    def check_fits(self, model: str, depth: int) -> None:
        if self.layers and max(self.layers) >= depth:
            raise UserError(f"variants.{self.name}.layers has {max(self.layers)}, but {model} has 0 to {depth - 1}")
        if not self.layers and self.n_layers > depth:
            raise UserError(f"variants.{self.name}.n_layers is {self.n_layers}, but {model} has {depth} layers")


class Rebased(Bundled):
    is_control = True

    name: Name = "rebased"
    method: Literal["rebased"] = "rebased"
    dial: Name
    onto: Name
    recalibrate: bool = True

    def chat_format(self, context: GenerationContext) -> ChatFormat:
        from upsafe.model.chat import Chat

        return Chat(context.base.folder()).format


class ExistingBundle(Bundled):
    name: Name = "bundle"
    method: Literal["bundle"] = "bundle"
    path: Path

    def local_files(self) -> list[Path]:
        return [self.path / "bundle.json", self.path / "weights.safetensors"]

    def description(self) -> dict[str, Any]:
        """Read without torch."""
        try:
            fields = dict(read_json(self.path / "bundle.json"))
            return {key: fields[key] for key in ("method", "n_experts", "routing")} | fields
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"variants.{self.name}: {self.path} is no folder with a readable bundle.json") from error

    def check(self) -> None:
        from upsafe.model.bundle import Bundle

        bundle = Bundle.open(self.path)
        bundle.check_weights()
        if bundle.calibration:
            bundle.calibration.check_serves(self.tau)
