"""LoRA fine-tuning on the dials' examples. Its knob scales the update."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.learner import Baseline, Fit, Material
from upsafe.model.base import load_model
from upsafe.settings import Count, Name, Positive, Sweep
from upsafe.training.settings import LoraStage, Targets


class Lora(Baseline):
    source = "changed base"

    name: Name = "lora"
    method: Literal["lora"] = "lora"
    scale: Sweep[Positive] = (0.5, 0.75, 1.0, 1.25)
    rank: Annotated[Count, Field(le=1024)] = 16
    targets: Targets = Targets()
    stage1: LoraStage = LoraStage()

    def knobs(self) -> Sequence[float]:
        return self.scale

    def fit_settings(self) -> list[Any]:
        return [self.model_dump(include={"method", "seed", "rank", "targets", "stage1"})]

    def fit(self, material: Material) -> Fit:
        from upsafe.training.loop import Run
        from upsafe.training.lora import fine_tune
        from upsafe.training.team import Team

        examples = material.encoded(material.train, self.targets)
        run = Run(material.label, examples, self.seed, Team(material.runtime), material.checkpoint)
        weights, curve = fine_tune(load_model(material.base.folder(), material.runtime), self.rank, self.stage1, run)
        summary = {"examples": len(examples), "steps": len(curve), "first loss": curve[0]["loss"]}
        return Fit(weights, sum(each.numel() for each in weights.values()), summary | {"last loss": curve[-1]["loss"]})

    def start(self, means: Means, knob: float | None) -> Backend:
        from safetensors.torch import load_file

        from upsafe.model.adapters import lora_config, merged

        config, weights = lora_config(self.rank, knob or 1), load_file(means.trained)
        with merged(means.base.folder(), config, weights, means.choice.runtime.dtype, means.scratch) as folder:
            return means.choice.start(folder, means.decoding, None)
