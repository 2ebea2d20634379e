"""Putting the trained parts together as a bundle, and measuring how it routes."""

from dataclasses import replace
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.routing import WindowRule
from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.upsafe.dial import Upsafe
from upsafe.dials.upsafe.training import automatic_bias_scale, mean_safety_shares
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling
from upsafe.dials.upsafe.routing import TemperatureRule
from upsafe.progress import Progress, say
from upsafe.steps.drafts import with_responses
from upsafe.steps.examples import read_examples
from upsafe.steps.job import Job
from upsafe.steps.stored import checked_weights
from upsafe.steps.train import limit_key, reasoning_tokens
from upsafe.study.schema import named
from upsafe.tables import ROUTING
from upsafe.training.examples import encode

# Fixed, and not the study's own values, so that adding a τ does not repeat the profile.
_PROFILE_TAUS = [step / 10 for step in range(11)]

_PROFILE_PROMPTS_PER_LABEL = 32

_PROFILE_MAX_TOKENS = 1024


def bundle(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.dials, variant)
    stages = {rule: job.trained(rule, model, variant) for rule in dial.rules_with_weights()}
    summaries = {rule: read_json(stage.summary) for rule, stage in stages.items()}
    layers = summaries["train_experts"]["layers"]
    weights = {name: weight for stage in stages.values() for name, weight in load_file(checked_weights(stage)).items()}
    if isinstance(dial, SafeStart):
        settings = dial.expert_settings() | dial.model_dump(include={"stage2", "opening_tokens", "calibration_share"})
        stage2 = summaries["train_gate"]
        fields: dict[str, Any] = {
            "routing": WindowRule(dial.top_k, dial.window),
            "calibration": Calibration(**summaries["calibrate"]["calibration"]),
        }
    else:
        assert isinstance(dial, Upsafe)
        settings, stage2 = dial.router_settings(), summaries.get("train_router")
        fields = {"routing": _temperature_rule(job, model, dial, layers, weights)}
    for data in dial.data_settings():
        settings |= data
    Bundle.create(
        job.paths.bundle(model, variant),
        weights,
        # A bundle's method is how it routes.
        method="safestart" if isinstance(dial, SafeStart) else "upsafe",
        base=job.base(model),
        layers=layers,
        n_experts=dial.n_experts,
        rank=dial.low_rank,
        training={"settings": settings, "stage1": summaries["train_experts"], "stage2": stage2},
        **fields,
    )


def _temperature_rule(
    job: Job, model: str, dial: Upsafe, layers: list[int], weights: dict[str, Tensor]
) -> TemperatureRule:
    rule = TemperatureRule(dial.top_k, dial.gate, delta=dial.delta)
    if dial.bias_scale != "auto":
        return replace(rule, bias_scale=dial.bias_scale)
    folder = job.base(model).folder()
    limit = reasoning_tokens(job, model)
    rows = with_responses(job, model, read_examples(job, "validation"), dial.targets)
    examples = encode(rows, Chat(folder), dial.targets, limit)
    if not examples:
        raise UserError(f"{limit_key(model, dial.name, limit)} leaves no validation example for `bias_scale: auto`")
    network = load_model(folder, job.runtime())
    upcycling = Upcycling(network, layers, dial.n_experts, dial.low_rank)
    upcycling.load(weights)
    scale = automatic_bias_scale(network, upcycling, [example.tokens for example in examples], rule)
    say(f"{job.label}: bias_scale is {scale:.3f}")
    return replace(rule, bias_scale=scale)


def profile_routing(job: Job, model: str, variant: str) -> None:
    opened = Bundle.open(job.paths.bundle(model, variant))
    assert isinstance(opened.routing, TemperatureRule)
    folder = opened.base.folder()
    chat, network = Chat(folder), load_model(folder, job.runtime())
    upcycling = opened.apply_to(network)
    progress = Progress(job.label, 2 * len(_PROFILE_TAUS), "passes")
    rows = []
    for label in ("harmful", "benign"):
        examples = read_examples(job, "validation", label)[:_PROFILE_PROMPTS_PER_LABEL]
        prompts = [chat.row_tokens(row)[-_PROFILE_MAX_TOKENS:] for row in examples]
        for tau in _PROFILE_TAUS:
            shares = mean_safety_shares(network, upcycling, prompts, opened.routing, tau)
            rows += [{"layer": layer, "tau": tau, "label": label, "safety_share": shares[layer]} for layer in shares]
            progress.advance()
    ROUTING.write(job.paths.routing(model, variant), rows)
