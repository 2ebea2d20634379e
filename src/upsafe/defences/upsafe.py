"""The paper's dial (UpSafe°C, arXiv 2510.02194)."""

from typing import Annotated, Any, Literal

from pydantic import Field

from upsafe.defences.dial import Dial, Rank, Taus
from upsafe.settings import Name, Positive
from upsafe.training.settings import ExpertStage, RouterStage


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

    def fitting(self) -> dict[str, Any]:
        layers, data = self.layer_choice(), self.data_settings()
        second = {"train_router": [layers, self.router_settings(), *data]} if self.stage2.epochs else {}
        return {"train_experts": [layers, self.expert_settings(), *data], **second}

    def bundling(self) -> list[Any]:
        return [self.gate, self.bias_scale, self.delta]

    def router_settings(self) -> dict[str, Any]:
        return self.expert_settings() | self.model_dump(mode="json", include={"stage2"})
