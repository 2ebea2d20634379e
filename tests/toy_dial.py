"""A whole dial in one file. A study uses it with `method: toy_dial.py:Blend`.

Every token's output is a blend of the original block and its best safety expert, and τ is the safety expert's share.
The dial has no Triton kernel, so it runs with `backend: transformers`.
"""

from dataclasses import dataclass
from functools import partial

import torch

from upsafe.dials.dial import Dial
from upsafe.model.layer import Route
from upsafe.model.routing import Routing
from upsafe.training.objectives import safety_experts
from upsafe.training.settings import ExpertStage, Rank, Stage


class Blend(Dial):
    """The settings that a config may give, and how to train."""

    routing_method = "blend"

    rank: Rank = 4
    stage1: ExpertStage = ExpertStage()

    def training_settings(self):
        return {"train_experts": [self.layer_choice(), self.expert_settings(), *self.data_settings()]}

    def gradient_stages(self):
        return {"train_experts": Stage("Safety experts", self.stage1, masks_general=True)}

    def train(self, rule, job):
        refusals = [record for record in job.records("train") if record["label"] == "harmful"]
        objective = partial(safety_experts, top_k=self.top_k, balance_weight=self.stage1.balance_weight)
        job.train(objective, job.training_data(refusals), self.expert_settings())

    def routing(self, job, layers, weights):
        return BlendRouting()


@dataclass(frozen=True)
class BlendRouting(Routing):
    """What a bundle needs at inference. Any fields would be saved in its bundle.json."""

    method = "blend"

    def policies(self, weights, layers, device, kernel):
        return lambda tau, prompts: BlendPolicy(tau, layers[0])


@dataclass
class BlendPolicy:
    """Routes one batch, whose rows each have their own τ."""

    tau: torch.Tensor
    first_layer: int
    forward_passes: int = 0
    scores = None

    def __call__(self, layer, hidden):
        self.forward_passes += layer.index == self.first_layer
        best = 1 + layer.router_logits(hidden)[..., 1:].argmax(-1)
        share = self.tau[:, None].expand_as(best)
        return Route(torch.stack([1 - share, share], -1), torch.stack([torch.zeros_like(best), best], -1))

    def engaged(self):
        # Each forward pass chooses one new token.
        return (self.tau > 0.5)[:, None].expand(-1, self.forward_passes)

    def last_engaged(self):
        return self.tau > 0.5
