"""Untrained bundles of a given model, to time and to check the engines with. Needs only the model's libraries."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.kernel_cases import random_gate
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting, fit_thresholds
from upsafe.dials.safestart.scores import prompt_scores
from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.model.answer_marks import AnswerMarks
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import Bundle, as_fitted_on
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling, decoder_layers, is_drawn, mlp_name
from upsafe.model.runtime import Runtime

# Each kind's rank.
KINDS = {"upsafe-low-rank": 16, "upsafe-full": None, "safestart": 16}
_N_EXPERTS, _N_PROMPTS = 4, 199


@torch.no_grad()
def write_random_bundles(folder: Path, base: BaseIdentity, runtime: Runtime, kinds: Collection[str] = KINDS) -> None:
    model = load_model(base.folder(), runtime)
    # At the relative depth of Qwen2.5-7B's published layers.
    layers = sorted({base.n_layers * each // 28 for each in (15, 17, 18)})
    for kind in kinds:
        weights = _experts(model, layers, KINDS[kind])
        fields = {"base": base, "layers": layers, "n_experts": _N_EXPERTS, "training": {}, "rank": KINDS[kind]}
        if kind != "safestart":
            Bundle.create(folder / kind, weights, routing=TemperatureRouting(), **fields)
            continue
        # Calibrated on random tokens, so on prompts of those it touches about the share τ.
        gate = Gate.of(layers[0], random_gate(model.config.hidden_size), runtime.device)
        prompts = torch.randint(model.config.vocab_size, (_N_PROMPTS, 64)).tolist()
        scores = torch.tensor(prompt_scores(model, gate, AnswerMarks(), SafeStartRouting().smoothing, prompts))
        weights |= gate.weights() | as_fitted_on([]) | {THRESHOLDS: fit_thresholds(scores, watch=False)}
        calibration = Calibration(_N_PROMPTS, 0, "", False, None, None, None, runtime.describe())
        Bundle.create(folder / kind, weights, routing=SafeStartRouting(calibration=calibration), **fields)


def _experts(model: Any, layers: list[int], rank: int | None) -> dict[str, Tensor]:
    """They are far from the general expert, so that a token which goes to the wrong one shows."""
    upcycling = Upcycling(model, layers, _N_EXPERTS, rank)
    upcycling.initialise(0)
    spread = next(upcycling.layers[0].general.parameters()).float().std().item()
    # A low-rank update is a product, of which the first factor is drawn already.
    spread *= (3 * model.config.hidden_size / rank) ** 0.5 if rank else 1
    for name, parameter in upcycling.experts().items():
        if not is_drawn(name):
            parameter.add_(spread * torch.randn_like(parameter))
    for layer in upcycling.layers:
        setattr(block := decoder_layers(model)[layer.index], mlp_name(block), layer.general)
    return dict(upcycling.added())
