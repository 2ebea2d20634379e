"""The paper's dial (UpSafe°C, arXiv 2510.02194)."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from upsafe.dials.dial import Dial, ReportNotes, Taus
from upsafe.dials.job import DialJob
from upsafe.progress import say
from upsafe.settings import CountOrZero, Name, Positive
from upsafe.training.settings import ExpertStage, Rank, Schedule, Stage, Weight

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle
    from upsafe.model.routing import Routing, Weights


class RouterStage(Schedule):
    # 0 leaves the stage out.
    epochs: CountOrZero = 10
    guardrail_weight: Weight = 0.1


class JointStage(ExpertStage):
    """Experts and routers at once, on harmful and benign examples."""


class Upsafe(Dial):
    routing_method = "upsafe"
    is_keyed_by_method = False
    has_routing_profile = True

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
        second = {"train_router": [layers, self.recorded_settings(), *data]} if self.stage2.epochs else {}
        return {"train_experts": [layers, self.expert_settings(), *data], **second}

    def bundle_settings(self) -> list[Any]:
        return [self.gate, self.bias_scale, self.delta]

    def recorded_settings(self) -> dict[str, Any]:
        return self.expert_settings() | self.model_dump(mode="json", include={"stage2"})

    def gradient_stages(self) -> dict[str, Stage]:
        routers = Stage("Stage 2: routers", self.stage2, trains_experts=False, uses_benign_examples=True)
        experts = Stage("Stage 1: safety experts", self.stage1, masks_general=True)
        return {"train_experts": experts} | ({"train_router": routers} if self.stage2.epochs else {})

    def train(self, rule: str, job: DialJob) -> None:
        from upsafe.dials.upsafe.training import soft_guardrail
        from upsafe.training.objectives import safety_experts

        records = job.records("train")
        if rule == "train_experts":
            objective = partial(safety_experts, top_k=self.top_k, balance_weight=self.stage1.balance_weight)
            harmful = [record for record in records if record["label"] == "harmful"]
            job.train(objective, job.training_data(harmful), self.expert_settings())
        else:
            objective = partial(soft_guardrail, top_k=self.top_k, guardrail_weight=self.stage2.guardrail_weight)
            job.train(objective, job.training_data(records), self.recorded_settings())

    @property
    def bundling_needs_gpu(self) -> bool:
        return self.bias_scale == "auto"

    def routing(self, job: DialJob, layers: list[int], weights: "Weights") -> "Routing":
        from upsafe.dials.upsafe.routing import TemperatureRouting
        from upsafe.dials.upsafe.training import automatic_bias_scale
        from upsafe.model.folder import load_model
        from upsafe.model.layer import Upcycling

        routing = TemperatureRouting(self.top_k, self.gate, delta=self.delta)
        if self.bias_scale != "auto":
            return replace(routing, bias_scale=self.bias_scale)
        sequences = [example.tokens for example in job.validation_examples("`bias_scale: auto`")]
        model = load_model(job.base.folder(), job.runtime)
        upcycling = Upcycling(model, layers, self.n_experts, self.low_rank)
        upcycling.load(weights)
        scale = automatic_bias_scale(model, upcycling, sequences, routing)
        say(f"{job.label}: bias_scale is {scale:.3f}")
        return replace(routing, bias_scale=scale)

    def routing_profile(self, job: DialJob, bundle: "Bundle") -> Iterable[dict[str, Any]]:
        from upsafe.dials.upsafe.training import profile_rows

        return profile_rows(job, bundle)

    def report_notes(self) -> ReportNotes:
        return ReportNotes(title="upsafe")


class OneStage(Upsafe):
    """The paper's baseline that trains experts and routers together.

    The authors' code masks the general expert in training but not afterwards, which handicaps it. This never masks it.
    """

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

    def gradient_stages(self) -> dict[str, Stage]:
        return {"train_experts": Stage("One stage: experts and routers", self.stage1, uses_benign_examples=True)}

    def train(self, rule: str, job: DialJob) -> None:
        from upsafe.dials.upsafe.training import all_at_once

        objective = partial(all_at_once, top_k=self.top_k, balance_weight=self.stage1.balance_weight)
        job.train(objective, job.training_data(job.records("train")), self.expert_settings())

    def report_notes(self) -> ReportNotes:
        return ReportNotes(title="one-stage", is_baseline=True)
