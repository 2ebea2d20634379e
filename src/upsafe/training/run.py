"""One stage of training by gradient descent, from the base model's folder to the trained weights."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.model.shape import Shape
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import Example
from upsafe.training.loop import Checkpoint, Curve, LoopContext, Objective, optimise
from upsafe.training.memory import LIMITS, Activations, Limits, reuses_lower_layers
from upsafe.training.passes import LowerLayers, Passes, shared_scratch
from upsafe.training.settings import Stage


@dataclass(frozen=True)
class TrainingRun:
    """Everything that a rank needs to train. It is pickled for each rank, so `objective` cannot be a lambda."""

    label: str
    base: Path
    layers: list[int]
    n_experts: int
    top_k: int
    rank: int | None
    seed: int
    stage: Stage
    objective: Callable[[Passes], Objective]
    # Each is an `Example`. If the stage shares prompts, each is a group whose `whole()` gives its examples.
    examples: Sequence[Any]
    checkpoint: Checkpoint
    # The file in which to cache the lower layers' output. With None, those layers run in every pass.
    scratch: Path | None
    # The weights of an earlier stage. With None, the experts and routers are initialised from the seed.
    start_from: Path | None = None
    limits: Limits = LIMITS

    def train(self, group: ProcessGroup) -> tuple[dict[str, Tensor], Curve]:
        """Only the main rank gets the weights: experts in the model's precision, and routers in float32."""
        # One rank at a time, because each copy passes through host memory.
        with group.in_turn():
            model = load_model(self.base, group.runtime)
        activations, lower = self.activations(model), None
        with ExitStack() as stack:
            if self.scratch and reuses_lower_layers(activations, self.stage):
                file = stack.enter_context(shared_scratch(self.scratch, group))
                lower = LowerLayers.replace_in(model, min(self.layers), self._sequences(), file, group, self.label)
            objective = self.objective(Passes(model, self._upcycled(model), activations, lower))
            dtypes = {name: parameter.dtype for name, parameter in objective.parameters.items()}
            context = LoopContext(self.label, self.examples, self.seed, group, self.checkpoint)
            curve = optimise(objective, self.stage.schedule, context)
        trained = objective.parameters if group.is_main else {}
        return {name: weight.to("cpu", dtypes[name]) for name, weight in trained.items()}, curve

    def activations(self, model: Any) -> Activations:
        shape = Shape.of_config(model.config.to_dict(), str(self.base))
        trains_experts, width = self.stage.trains_experts, model.dtype.itemsize
        return Activations(
            shape, self.layers, self.n_experts, self.top_k, self.rank, trains_experts, width, self.limits
        )

    def _sequences(self) -> list[Example]:
        if self.stage.shares_prompts:
            return [example for group in self.examples for example in group.whole()]
        return list(self.examples)

    def _upcycled(self, model: Any) -> Upcycling:
        upcycling = Upcycling(model, self.layers, self.n_experts, self.rank)
        if self.start_from:
            upcycling.load(load_file(self.start_from))
        else:
            upcycling.initialise(self.seed)
        # Low-rank experts share the general expert's weights, so those can be freed only beside full experts.
        if self.stage.masks_general and self.rank is None:
            for layer in upcycling.layers:
                layer.general.to("meta")
        return upcycling
