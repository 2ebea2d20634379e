"""The paper's dial (UpSafe°C, arXiv 2510.02194)."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from upsafe.dials.dial import Dial, Rank, Taus
from upsafe.settings import Name, Positive
from upsafe.training.settings import ExpertStage, JointStage, RouterStage


class Upsafe(Dial):
    name: Name = "upsafe"
    method: Literal["upsafe", "one-stage"] = "upsafe"
    tau: Taus = tuple(step / 10 for step in range(11))
    gate: Literal["equation", "released"] = "equation"
    bias_scale: Positive | Literal["auto"] = 1.0
    delta: Annotated[float, Field(ge=1e-30)] = 1e-9
    rank: Rank = "full"
    stage1: ExpertStage = ExpertStage()
    stage2: RouterStage = RouterStage()

    def training_settings(self) -> dict[str, Any]:
        layers, data = self.layer_choice(), self.data_settings()
        second = {"train_router": [layers, self.router_settings(), *data]} if self.stage2.epochs else {}
        return {"train_experts": [layers, self.expert_settings(), *data], **second}

    def bundling(self) -> list[Any]:
        return [self.gate, self.bias_scale, self.delta]

    def router_settings(self) -> dict[str, Any]:
        return self.expert_settings() | self.model_dump(mode="json", include={"stage2"})


class OneStage(Upsafe):
    name: Name = "one-stage"
    method: Literal["one-stage"] = "one-stage"
    stage1: JointStage = JointStage()
    stage2: RouterStage = RouterStage(epochs=0)

    @model_validator(mode="after")
    def _has_one_stage(self) -> Self:
        if self.stage2.epochs:
            raise ValueError("a one-stage variant has no stage2")
        return self

    def expert_settings(self) -> dict[str, object]:
        return super().expert_settings() | {"method": self.method}
