"""The paper's one-stage baseline: the same mixture of experts, with experts and routers trained at once.

The authors' code masks the general expert in training and not afterwards, which handicaps it. Here it is never masked.
"""

from typing import Literal, Self

from pydantic import model_validator

from upsafe.defences.upsafe import Upsafe
from upsafe.settings import Name
from upsafe.training.settings import JointStage, RouterStage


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
