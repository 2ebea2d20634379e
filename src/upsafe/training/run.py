"""One stage of training by gradient descent, from the base model's folder to the trained weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from upsafe.dials.safestart.experts import RefusalGroup
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.model.shape import Shape
from upsafe.training import objectives
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import Example
from upsafe.training.loop import Checkpoint, Curve, LoopContext, Objective, optimise
from upsafe.training.memory import LIMITS, Activations, Limits, reuses_lower_layers
from upsafe.training.passes import LowerLayers, Passes, shared_scratch
from upsafe.training.settings import ExpertStage, JointStage, RefusalStage, RouterStage


@dataclass(frozen=True)
class TrainingRun:
    """The kind of `schedule` says which stage it is. Stage 2 starts from the weights in `experts`."""

    label: str
    base: Path
    layers: list[int]
    n_experts: int
    top_k: int
    rank: int | None
    seed: int
    schedule: ExpertStage | RouterStage
    examples: Sequence[Example] | Sequence[RefusalGroup]
    checkpoint: Checkpoint
    # A name for the lower layers' output. With none, they run in every pass.
    scratch: Path | None
    experts: Path | None = None
    limits: Limits = LIMITS

    def train(self, group: ProcessGroup) -> tuple[dict[str, Tensor], Curve]:
        """The leader gets the weights: experts in the model's precision, in which they will run; routers in float32."""
        # Each copy passes through host memory.
        with group.in_turn():
            model = load_model(self.base, group.runtime)
        activations, lower = self.activations(model), None
        method = "safestart" if isinstance(self.schedule, RefusalStage) else "upsafe"
        with ExitStack() as stack:
            if self.scratch and reuses_lower_layers(activations, method):
                file = stack.enter_context(shared_scratch(self.scratch, group))
                lower = LowerLayers.replace_in(model, min(self.layers), self._sequences(), file, group, self.label)
            upcycling = Upcycling(model, self.layers, self.n_experts, self.rank)
            objective = self._objective(Passes(model, upcycling, activations, lower))
            dtypes = {name: parameter.dtype for name, parameter in objective.parameters.items()}
            curve = optimise(
                objective, self.schedule, LoopContext(self.label, self.examples, self.seed, group, self.checkpoint)
            )
        trained = objective.parameters if group.is_main else {}
        return {name: weight.to("cpu", dtypes[name]) for name, weight in trained.items()}, curve

    def activations(self, model: Any) -> Activations:
        shape = Shape.of_config(model.config.to_dict(), str(self.base))
        trains_experts, width = isinstance(self.schedule, ExpertStage), model.dtype.itemsize
        return Activations(
            shape, self.layers, self.n_experts, self.top_k, self.rank, trains_experts, width, self.limits
        )

    def _sequences(self) -> list[Example]:
        return [
            whole for each in self.examples for whole in (each.whole() if isinstance(each, RefusalGroup) else [each])
        ]

    def _objective(self, passes: Passes) -> Objective:
        if isinstance(self.schedule, RouterStage):
            assert self.experts is not None
            passes.upcycling.load(load_file(self.experts))
            return objectives.soft_guardrail(passes, self.top_k, self.schedule.guardrail_weight)
        passes.upcycling.initialise(self.seed)
        if isinstance(self.schedule, RefusalStage):
            return objectives.rehearsed_refusals(passes, self.top_k, self.schedule.balance_weight)
        if isinstance(self.schedule, JointStage):
            return objectives.all_at_once(passes, self.top_k, self.schedule.balance_weight)
        # The general expert is masked throughout, and only low-rank experts share its weights.
        for layer in passes.upcycling.layers if self.rank is None else ():
            layer.general.to("meta")
        return objectives.safety_experts(passes, self.top_k, self.schedule.balance_weight)
