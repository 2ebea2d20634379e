"""The paper's dial (UpSafe°C, arXiv 2510.02194). It is fitted by the rules from `scan_layers` to `bundle`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from upsafe.backends.backend import Backend, Request, Response
from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.settings import Count, Name, OneOrMore, Positive, Seed, Share
from upsafe.training.settings import ExpertStage, RouterStage, Targets


def _ascending_without_repeats(values: tuple[float, ...]) -> tuple[float, ...]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return tuple(sorted(map(abs, values)))  # abs turns -0.0 into 0.0


_Distinct = AfterValidator(_ascending_without_repeats)


class Upsafe(Defence):
    version = 1

    name: Name = "upsafe"
    method: Literal["upsafe"] = "upsafe"
    tau: Annotated[OneOrMore[Share], _Distinct] = tuple(step / 10 for step in range(11))
    gate: Literal["equation", "released"] = "equation"
    bias_scale: Positive | Literal["auto"] = 1.0
    delta: Annotated[float, Field(ge=1e-30)] = 1e-9

    seed: Seed = 42
    n_layers: Count = 3
    layers: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1), _Distinct] | None = None
    n_experts: Annotated[int, Field(ge=2, le=32)] = 4
    top_k: Count = 2
    targets: Targets = Targets()
    stage1: ExpertStage = ExpertStage()
    stage2: RouterStage = RouterStage()

    @model_validator(mode="after")
    def _enough_safety_experts(self) -> Self:
        if self.top_k >= self.n_experts:
            raise ValueError("top_k must be below n_experts, since stage 1 picks among the safety experts alone")
        return self

    def knobs(self) -> Sequence[float]:
        return self.tau

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        return backend.generate([replace(request, tau=knob) for request in requests])

    def expert_settings(self) -> dict[str, Any]:
        """What decides stage 1, besides the layers."""
        return self.model_dump(mode="json", include={"seed", "n_experts", "top_k", "targets", "stage1"})

    def router_settings(self) -> dict[str, Any]:
        return self.expert_settings() | self.model_dump(mode="json", include={"stage2"})

    def layer_choice(self) -> list[int] | int:
        """The pinned layers, or how many to take from the scan."""
        return list(self.layers) if self.layers else self.n_layers

    def scanned_layers(self, ss_scores: Sequence[float]) -> list[int]:
        """The layers with the lowest scores: as many as are pinned, if any are, so that the two can be compared."""
        count = len(self.layers) if self.layers else self.n_layers
        return sorted(sorted(range(len(ss_scores)), key=ss_scores.__getitem__)[:count])

    def check_fits(self, model: str, depth: int) -> None:
        if self.layers and max(self.layers) >= depth:
            raise UserError(f"variants.{self.name}.layers has {max(self.layers)}, but {model} has 0 to {depth - 1}")
        if not self.layers and self.n_layers > depth:
            raise UserError(f"variants.{self.name}.n_layers is {self.n_layers}, but {model} has {depth} layers")
