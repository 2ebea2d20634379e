"""Training by gradient descent: either method's safety experts, and the routers of the paper's."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from upsafe.data.records import describe_counts
from upsafe.dials.dial import Dial
from upsafe.dials.safestart.experts import RefusalGroup, rehearsals
from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.upsafe.dial import OneStage, Upsafe
from upsafe.errors import UserError
from upsafe.files import PARTIAL_SUFFIX, copy, link_or_copy, read_json
from upsafe.model.chat import Chat
from upsafe.progress import say
from upsafe.steps.drafts import with_responses
from upsafe.steps.examples import examples_of, with_own_answers_marked
from upsafe.steps.job import Job
from upsafe.steps.safestart import drafted
from upsafe.steps.scan import chosen_layers
from upsafe.steps.stored import checked_weights, store_trained, train_once
from upsafe.study.local_files import FileWatch
from upsafe.study.paths import Trained
from upsafe.study.schema import named
from upsafe.training.distributed import ProcessGroup, run_distributed
from upsafe.training.examples import Example, encode
from upsafe.training.loop import Checkpoint
from upsafe.training.run import TrainingRun
from upsafe.training.settings import ExpertStage, RouterStage, Targets
from upsafe.training.targets import answers_alone, drop_unshortenable, reasoning_gives_label_away


def train_experts(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.dials, variant)
    assert isinstance(dial, Upsafe | SafeStart)
    if isinstance(dial, SafeStart):
        lesson = _rehearsed(job, model, dial)
    else:
        rows = [
            row for row in examples_of(job, dial, "train") if row["label"] == "harmful" or isinstance(dial, OneStage)
        ]
        lesson = encoded(job, model, dial.name, dial.targets, rows)
    _train(job, model, dial, chosen_layers(job, model, dial), lesson, dial.stage1, dial.expert_settings())


def train_router(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.upsafes, variant)
    experts = job.trained("train_experts", model, variant)
    summary = read_json(experts.summary)
    lesson = encoded(job, model, dial.name, dial.targets, examples_of(job, dial, "train"))
    depends_on = [dial.router_settings(), summary["weights_sha256"]]
    _train(job, model, dial, summary["layers"], lesson, dial.stage2, depends_on, checked_weights(experts))


def reasoning_tokens(job: Job, model: str) -> int | None:
    """None unless it is a reasoning model."""
    entry = named(job.study.models, model)
    return entry.reasoning_tokens if entry.reasoning else None


def limit_key(model: str, variant: str, reasoning_tokens: int | None) -> str:
    """The setting that limits an example's length."""
    return f"models.{model}.reasoning_tokens" if reasoning_tokens else f"variants.{variant}.targets.max_tokens"


class TrainingData(NamedTuple):
    """All that a stage's examples are made from, and how: with a count of each reason for which a record gave none."""

    material: object
    examples: Callable[[Chat], tuple[Sequence[Example] | Sequence[RefusalGroup], dict[str, int]]]


def encoded(job: Job, model: str, variant: str, targets: Targets, rows: list[dict[str, Any]]) -> TrainingData:
    is_brief, limit = targets.refusals == "brief", reasoning_tokens(job, model)
    rows = with_own_answers_marked(job, variant, with_responses(job, model, rows, targets), targets)
    records = drop_unshortenable(rows, targets) if is_brief else rows
    if not any(record["label"] == "harmful" for record in records):
        raise UserError(f"variants.{variant}: no harmful example has a refusal to cut; see its targets.refusals")
    not_refused = {"not_refused": len(rows) - len(records)} if is_brief else {}
    # The routers would learn to spot reasoning, which every response of this model has.
    if limit and reasoning_gives_label_away(records):
        say(f"{job.label}: warning: only one label's responses have think blocks, so this stage empties them all")
        records = answers_alone(records)

    def examples(chat: Chat) -> tuple[Sequence[Example], dict[str, int]]:
        made = encode(records, chat, targets, limit)
        if {example.harmful for example in made} != {record["label"] == "harmful" for record in records}:
            raise UserError(f"{limit_key(model, variant, limit)} leaves no room for a response after the prompts")
        return made, {"too_long": len(records) - len(made)} | not_refused

    return TrainingData([records, {"reasoning_tokens": limit}] if limit else records, examples)


def _rehearsed(job: Job, model: str, dial: SafeStart) -> TrainingData:
    """Without think blocks for any model: they open as its own do, which would leave the window nothing to learn."""
    records, left_out = drafted(job, model, dial)
    return TrainingData(
        [records, dial.opening_tokens, left_out],
        lambda chat: (rehearsals(records, chat, dial.targets, dial.stage1, dial.opening_tokens, dial.seed), left_out),
    )


def _train(
    job: Job,
    model: str,
    dial: Dial,
    layers: list[int],
    lesson: TrainingData,
    schedule: ExpertStage | RouterStage,
    depends_on: object,
    experts: Path | None = None,
) -> None:
    base, runtime = job.base(model), job.runtime()
    chat_key = job.chat_format(model).key(lesson.material)
    stored = Trained(job.entry(base.digest, layers, lesson.material, depends_on, runtime.key, *chat_key))

    def train() -> None:
        examples, left_out = lesson.examples(Chat(base.folder()))
        reasons = describe_counts(left_out).replace("_", " ")
        say(f"{job.label}: layers {layers}, {len(examples)} examples; left out: {reasons}")
        course = TrainingRun(
            label=job.label,
            base=base.folder(),
            layers=layers,
            n_experts=dial.n_experts,
            top_k=dial.top_k,
            rank=dial.low_rank,
            seed=dial.seed,
            schedule=schedule,
            examples=examples,
            checkpoint=Checkpoint(stored.checkpoint, job.checkpoint_seconds),
            scratch=stored.folder / f".lower{PARTIAL_SUFFIX}",
            experts=experts,
        )
        summary = {"layers": layers, "examples": len(examples), **left_out}
        run_distributed(partial(_train_and_store, course, stored, summary, job.watch), runtime, job.processes)

    train_once(job, stored, train)
    output = job.paths.trained(job.rule, model, dial.name)
    link_or_copy(stored.weights, output.weights)
    copy(stored.losses, output.losses)
    copy(stored.summary, output.summary)


def _train_and_store(
    course: TrainingRun, stored: Trained, summary: dict[str, Any], watch: FileWatch, group: ProcessGroup
) -> None:
    watch.start()  # This may be a process of its own.
    weights, curve = course.train(group)
    if group.is_main:
        summary = summary | {"steps": len(curve), "runtime": group.runtime.describe()}
        store_trained(stored, weights, summary, course.checkpoint.seconds_spent(group), curve)
