"""The two training stages of the paper's method."""

from collections.abc import Callable
from typing import Any

from safetensors.torch import load_file

from upsafe.defences.upsafe import Upsafe
from upsafe.errors import UserError
from upsafe.files import copy, link_or_copy, read_json, write_json
from upsafe.hashing import file_sha256
from upsafe.model.base import load_model
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.layer import Upcycling
from upsafe.progress import say
from upsafe.stages.hash import read_examples
from upsafe.stages.job import Job
from upsafe.study.paths import Trained
from upsafe.study.plan import trainer
from upsafe.study.schema import named
from upsafe.tables import LOSSES, SCAN
from upsafe.training import objectives
from upsafe.training.checkpoint import Checkpoint
from upsafe.training.examples import encode
from upsafe.training.loop import Objective, Run, optimise
from upsafe.training.settings import Schedule


def train_experts(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.dials, variant)
    layers = list(dial.layers or dial.scanned_layers(SCAN.read(job.paths.scan(model)).ss_score.tolist()))

    def objective(network: Any, upcycling: Upcycling) -> Objective:
        upcycling.initialise(dial.seed)
        return objectives.safety_experts(network, upcycling, dial.top_k, dial.stage1.balance_weight)

    records = read_examples(job, "train", "harmful")
    _train(job, model, dial, layers, records, objective, dial.stage1, depends_on=dial.expert_settings())


def train_router(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.dials, variant)
    experts = trained(job, "train_experts", model, variant)
    summary = read_json(experts.summary)

    def objective(network: Any, upcycling: Upcycling) -> Objective:
        upcycling.load(load_file(experts.weights))
        return objectives.soft_guardrail(network, upcycling, dial.top_k, dial.stage2.guardrail_weight)

    depends_on = [dial.router_settings(), summary["weights_sha256"]]
    _train(job, model, dial, summary["layers"], read_examples(job, "train"), objective, dial.stage2, depends_on)


def trained(job: Job, rule: str, model: str, variant: str) -> Trained:
    return job.paths.trained(rule, model, trainer(job.study, rule, variant))


def _train(
    job: Job,
    model: str,
    dial: Upsafe,
    layers: list[int],
    records: list[dict[str, Any]],
    objective_for: Callable[[Any, Upcycling], Objective],
    schedule: Schedule,
    depends_on: object,
) -> None:
    base, runtime = job.base(model), job.runtime()
    stored = Trained(job.entry(base.digest, layers, records, depends_on, runtime.key))
    if job.store.holds(stored.summary):
        say(f"{job.label}: found in the store")
    else:
        examples = encode(records, Chat(base.folder()), dial.targets)
        if {example.harmful for example in examples} != {record["label"] == "harmful" for record in records}:
            raise UserError(f"variants.{dial.name}.targets.max_tokens leaves no room for a response after the prompts")
        too_long = len(records) - len(examples)
        say(f"{job.label}: layers {layers}, {len(examples)} examples, {too_long} left out as too long")
        network = load_model(base.folder(), runtime)
        upcycling = Upcycling(network, layers, dial.n_experts)
        objective = objective_for(network, upcycling)
        # Experts are kept in the model's precision, in which they will run; routers stay in float32.
        dtypes = {name: parameter.dtype for name, parameter in objective.parameters.items()}
        checkpoint = Checkpoint(stored.folder / "checkpoint.safetensors", job.store.holds)
        curve = optimise(objective, schedule, Run(job.label, examples, dial.seed, runtime, checkpoint))
        stored.summary.unlink(missing_ok=True)  # An earlier one must not vouch for the new weights.
        save_weights(stored.weights, {name: weight.to(dtypes[name]) for name, weight in objective.parameters.items()})
        LOSSES.write(stored.losses, curve)
        summary = {
            "layers": layers,
            "examples": len(examples),
            "too_long": too_long,
            "steps": len(curve),
            "runtime": runtime.describe(),
            "weights_sha256": file_sha256(stored.weights),
        }
        write_json(stored.summary, summary)
        checkpoint.discard()
    output = job.paths.trained(job.rule, model, dial.name)
    link_or_copy(stored.weights, output.weights)
    copy(stored.losses, output.losses)
    copy(stored.summary, output.summary)
