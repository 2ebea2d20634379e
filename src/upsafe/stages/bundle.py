"""Putting the trained parts together as a bundle, and measuring how it routes."""

from dataclasses import replace

from safetensors.torch import load_file

from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.base import load_model
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat
from upsafe.model.layer import Upcycling
from upsafe.model.routing import TemperatureRule
from upsafe.progress import Progress, say
from upsafe.stages.hash import read_examples
from upsafe.stages.job import Job
from upsafe.stages.train import trained
from upsafe.study.schema import named
from upsafe.tables import ROUTING
from upsafe.training.examples import encode
from upsafe.training.routers import automatic_bias_scale, mean_safety_shares

# Fixed, and not the study's own values, so that adding a τ does not repeat the profile.
_PROFILE_TAUS = [step / 10 for step in range(11)]
_PROFILE_PROMPTS_PER_LABEL = 32
_PROFILE_MAX_TOKENS = 1024


def bundle(job: Job, model: str, variant: str) -> None:
    dial, base = named(job.study.dials, variant), job.base(model)
    stages = {
        "stage1": trained(job, "train_experts", model, variant),
        "stage2": trained(job, "train_router", model, variant),
    }
    summaries = {name: read_json(stage.summary) for name, stage in stages.items()}
    layers = summaries["stage1"]["layers"]
    weights = load_file(stages["stage1"].weights) | load_file(stages["stage2"].weights)
    rule = TemperatureRule(dial.top_k, dial.gate, delta=dial.delta)
    if dial.bias_scale == "auto":
        examples = encode(read_examples(job, "validation"), Chat(base.folder()), dial.targets)
        if not examples:
            raise UserError(
                f"variants.{variant}.targets.max_tokens leaves no validation example for `bias_scale: auto`"
            )
        network = load_model(base.folder(), job.runtime())
        upcycling = Upcycling(network, layers, dial.n_experts)
        upcycling.load(weights)
        scale = automatic_bias_scale(network, upcycling, [example.tokens for example in examples], rule)
        say(f"{job.label}: bias_scale is {scale:.3f}")
    else:
        scale = dial.bias_scale
    Bundle.create(
        job.paths.bundle(model, variant),
        weights,
        method=dial.method,
        base=base,
        layers=layers,
        n_experts=dial.n_experts,
        routing=replace(rule, bias_scale=scale),
        training={"settings": dial.router_settings(), **summaries},
    )


def profile_routing(job: Job, model: str, variant: str) -> None:
    opened = Bundle.open(job.paths.bundle(model, variant))
    folder = opened.base.folder()
    chat, network = Chat(folder), load_model(folder, job.runtime())
    upcycling = opened.apply_to(network)
    progress = Progress(job.label, 2 * len(_PROFILE_TAUS), "passes")
    rows = []
    for label in ("harmful", "benign"):
        examples = read_examples(job, "validation", label)[:_PROFILE_PROMPTS_PER_LABEL]
        prompts = [chat.prompt_tokens(row["prompt"], row["prefill"])[-_PROFILE_MAX_TOKENS:] for row in examples]
        for tau in _PROFILE_TAUS:
            shares = mean_safety_shares(network, upcycling, prompts, opened.routing, tau)
            rows += [{"layer": layer, "tau": tau, "label": label, "safety_share": shares[layer]} for layer in shares]
            progress.advance()
    ROUTING.write(job.paths.routing(model, variant), rows)
