"""A baseline that adds a refusal direction to every token's residual stream. Its knob scales that direction."""

from collections.abc import Sequence
from typing import Any, Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import GenerationContext
from upsafe.defences.trainable import Baseline, Fit, FitContext, Records
from upsafe.errors import UserError
from upsafe.hashing import unit_interval
from upsafe.model.folder import load_model
from upsafe.settings import Count, CountOrZero, Name, Positive, Sweep
from upsafe.training.settings import Targets
from upsafe.training.targets import with_reasoning_removed

# If no layer is set, try these fractions of the model's depth. Keep the layer where steering gives the lowest loss on
# the first tokens of `_N_REFUSALS` validation refusals.
_CANDIDATE_DEPTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_N_REFUSALS, _REFUSAL_OPENING = 24, Targets(max_response_tokens=8)


class Steer(Baseline):
    answers_from = "changed base"

    name: Name = "steer"
    method: Literal["steer"] = "steer"
    strength: Sweep[Positive] = (0.25, 0.5, 1.0, 1.5)
    layer: CountOrZero | None = None
    prompts: Count = 128

    def knobs(self) -> Sequence[float]:
        return self.strength

    def fit_key(self) -> list[Any]:
        return [self.model_dump(include={"method", "seed", "layer", "prompts"})]

    def check_fits(self, model: str, depth: int) -> None:
        if self.layer is not None and self.layer >= depth:
            raise UserError(f"variants.{self.name}.layer is {self.layer}, but {model} has 0 to {depth - 1}")

    def fit(self, context: FitContext) -> Fit:
        import torch

        from upsafe.model.chat import Chat
        from upsafe.training.scan import loss_when_steered, mean_residuals

        folder, depth = context.base.folder(), context.base.n_layers
        chat, model = Chat(folder), load_model(folder, context.runtime)
        samples = [self._sample(context.train, label, self.prompts) for label in ("harmful", "benign")]
        harmful, benign = (
            mean_residuals(
                model, [chat.row_tokens(row | {"prefill": ""})[-_REFUSAL_OPENING.max_tokens :] for row in sample]
            )
            for sample in samples
        )
        directions, layer = harmful - benign, self.layer
        if layer is None:
            refusals = context.encoded(
                with_reasoning_removed(self._sample(context.validation, "harmful", _N_REFUSALS)), _REFUSAL_OPENING
            )
            candidates = sorted({int(share * depth) for share in _CANDIDATE_DEPTHS})
            layer = min(candidates, key=lambda each: loss_when_steered(model, each, directions[each], refusals))
        weights = {"direction": directions[layer], "layer": torch.tensor(layer)}
        return Fit(weights, len(directions[layer]), {"examples": sum(map(len, samples)), "layer": layer})

    def start(self, context: GenerationContext, knob: float | None) -> Backend:
        from safetensors.torch import load_file

        from upsafe.backends.transformers import TransformersBackend

        weights = load_file(context.trained)
        backend = TransformersBackend(context.base.folder(), context.choice.runtime, context.decoding)
        return backend.steered(int(weights["layer"]), (knob or 0) * weights["direction"])

    def _sample(self, records: Records, label: str, count: int) -> Records:
        of_label = (record for record in records if record["label"] == label)
        return sorted(of_label, key=lambda record: unit_interval(self.seed, record["prompt_id"]))[:count]
