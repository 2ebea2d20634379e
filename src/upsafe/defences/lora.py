"""A baseline: LoRA fine-tuning on the same examples as the dials. Its knob scales the weight update."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from upsafe.backends.backend import Backend
from upsafe.defences.defence import GenerationContext
from upsafe.defences.trainable import Baseline, Fit, FitContext
from upsafe.model.folder import load_model
from upsafe.settings import Count, Name, Positive, Sweep
from upsafe.training.settings import LoraStage, Targets


class Lora(Baseline):
    answers_from = "changed base"

    name: Name = "lora"
    method: Literal["lora"] = "lora"
    scale: Sweep[Positive] = (0.5, 0.75, 1.0, 1.25)
    rank: Annotated[Count, Field(le=1024)] = 16
    targets: Targets = Targets()
    stage1: LoraStage = LoraStage()

    def knobs(self) -> Sequence[float]:
        return self.scale

    def fit_key(self) -> list[Any]:
        return [self.model_dump(include={"method", "seed", "rank", "targets", "stage1"})]

    def fit(self, context: FitContext) -> Fit:
        from upsafe.training.distributed import ProcessGroup
        from upsafe.training.loop import LoopContext
        from upsafe.training.lora import fine_tune

        examples = context.encoded(context.train, self.targets)
        run = LoopContext(context.label, examples, self.seed, ProcessGroup(context.runtime), context.checkpoint)
        weights, curve = fine_tune(load_model(context.base.folder(), context.runtime), self.rank, self.stage1, run)
        summary = {"examples": len(examples), "steps": len(curve), "first loss": curve[0]["loss"]}
        return Fit(weights, sum(each.numel() for each in weights.values()), summary | {"last loss": curve[-1]["loss"]})

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        from safetensors.torch import load_file

        from upsafe.model.adapters import lora_config, merged

        config, weights = lora_config(self.rank, knob or 1), load_file(context.trained)
        with merged(context.base.folder(), config, weights, context.choice.runtime.dtype, context.scratch) as folder:
            return context.choice.start(folder, context.decoding, None)
