"""Training by gradient descent: either method's safety experts, and the routers of the paper's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from safetensors.torch import load_file

from upsafe.data.records import describe_counts
from upsafe.defences.dial import Dial
from upsafe.defences.safestart import SafeStart
from upsafe.defences.upsafe import Upsafe
from upsafe.errors import UserError
from upsafe.files import copy, link_or_copy, read_json
from upsafe.model.base import load_model
from upsafe.model.chat import Chat
from upsafe.model.layer import Upcycling
from upsafe.progress import say
from upsafe.stages.hash import read_examples
from upsafe.stages.job import Job
from upsafe.stages.safestart import drafted
from upsafe.stages.scan import chosen_layers
from upsafe.stages.stored import store_trained
from upsafe.study.paths import Trained
from upsafe.study.schema import named
from upsafe.training import objectives
from upsafe.training.checkpoint import Checkpoint
from upsafe.training.examples import encode
from upsafe.training.loop import Objective, Run, Sized, optimise
from upsafe.training.rehearsals import rehearsals
from upsafe.training.settings import Schedule
from upsafe.training.targets import without_uncut


def train_experts(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.dials, variant)
    assert isinstance(dial, Upsafe | SafeStart)

    def objective(network: Any, upcycling: Upcycling) -> Objective:
        upcycling.initialise(dial.seed)
        kind = objectives.rehearsed_refusals if isinstance(dial, SafeStart) else objectives.safety_experts
        return kind(network, upcycling, dial.top_k, dial.stage1.balance_weight)

    lesson = (
        _rehearsed(job, model, dial)
        if isinstance(dial, SafeStart)
        else _encoded(dial, read_examples(job, "train", "harmful"))
    )
    _train(job, model, dial, chosen_layers(job, model, dial), lesson, objective, dial.stage1, dial.expert_settings())


def train_router(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.upsafes, variant)
    experts = job.trained("train_experts", model, variant)
    summary = read_json(experts.summary)

    def objective(network: Any, upcycling: Upcycling) -> Objective:
        upcycling.load(load_file(experts.weights))
        return objectives.soft_guardrail(network, upcycling, dial.top_k, dial.stage2.guardrail_weight)

    lesson, depends_on = (
        _encoded(dial, read_examples(job, "train")),
        [dial.router_settings(), summary["weights_sha256"]],
    )
    _train(job, model, dial, summary["layers"], lesson, objective, dial.stage2, depends_on)


class _Lesson(NamedTuple):
    """All that a stage's examples are made from, and how: with a count of each reason for which a record gave none."""

    material: object
    examples: Callable[[Chat], tuple[Sequence[Sized], dict[str, int]]]


def _encoded(dial: Dial, rows: list[dict[str, Any]]) -> _Lesson:
    is_brief = dial.targets.refusals == "brief"
    records = without_uncut(rows, dial.targets) if is_brief else rows
    if not any(record["label"] == "harmful" for record in records):
        raise UserError(f"variants.{dial.name}: no harmful example has a refusal to cut; see its targets.refusals")
    not_refused = {"not_refused": len(rows) - len(records)} if is_brief else {}

    def examples(chat: Chat) -> tuple[Sequence[Sized], dict[str, int]]:
        encoded = encode(records, chat, dial.targets)
        if {example.harmful for example in encoded} != {record["label"] == "harmful" for record in records}:
            raise UserError(f"variants.{dial.name}.targets.max_tokens leaves no room for a response after the prompts")
        return encoded, {"too_long": len(records) - len(encoded)} | not_refused

    return _Lesson(records, examples)


def _rehearsed(job: Job, model: str, dial: SafeStart) -> _Lesson:
    records, left_out = drafted(job, model, dial)
    return _Lesson(
        [records, dial.opening_tokens, left_out],
        lambda chat: (rehearsals(records, chat, dial.targets, dial.stage1, dial.opening_tokens, dial.seed), left_out),
    )


def _train(
    job: Job,
    model: str,
    dial: Dial,
    layers: list[int],
    lesson: _Lesson,
    objective_for: Callable[[Any, Upcycling], Objective],
    schedule: Schedule,
    depends_on: object,
) -> None:
    base, runtime = job.base(model), job.runtime()
    stored = Trained(job.entry(base.digest, layers, lesson.material, depends_on, runtime.key))
    if job.store.holds(stored.summary):
        say(f"{job.label}: found in the store")
    else:
        examples, left_out = lesson.examples(Chat(base.folder()))
        reasons = describe_counts(left_out).replace("_", " ")
        say(f"{job.label}: layers {layers}, {len(examples)} examples; left out: {reasons}")
        network = load_model(base.folder(), runtime)
        upcycling = Upcycling(network, layers, dial.n_experts, dial.low_rank)
        objective = objective_for(network, upcycling)
        # Experts are kept in the model's precision, in which they will run; routers stay in float32.
        dtypes = {name: parameter.dtype for name, parameter in objective.parameters.items()}
        checkpoint = Checkpoint(stored.folder / "checkpoint.safetensors", job.store.holds)
        curve = optimise(objective, schedule, Run(job.label, examples, dial.seed, runtime, checkpoint))
        summary = {
            "layers": layers,
            "examples": len(examples),
            **left_out,
            "steps": len(curve),
            "runtime": runtime.describe(),
        }
        store_trained(
            stored, {name: weight.to(dtypes[name]) for name, weight in objective.parameters.items()}, summary, curve
        )
        checkpoint.discard()
    output = job.paths.trained(job.rule, model, dial.name)
    link_or_copy(stored.weights, output.weights)
    copy(stored.losses, output.losses)
    copy(stored.summary, output.summary)
