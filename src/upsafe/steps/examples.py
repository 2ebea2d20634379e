"""From the training sources to one model's examples. The model itself writes the responses that the sources lack."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from upsafe.backends.backend import Decoding, by_length, requests
from upsafe.data.contexts import with_balanced_contexts
from upsafe.data.identity import split_id
from upsafe.data.records import describe_counts
from upsafe.data.source import Source, behaviours_left_out
from upsafe.defences.trainable import Records, TrainableDefence
from upsafe.dials.job import TrainingData
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.reasoning import THINK
from upsafe.steps.context import JobContext
from upsafe.steps.stored import answer_rows, run_in_shards
from upsafe.study.paths import Paths
from upsafe.study.schema import Study, named
from upsafe.tables import ANSWERS, EXAMPLES, RECORDS
from upsafe.training.frames import Frames, without_system_role
from upsafe.training.settings import Targets
from upsafe.training.targets import (
    AS_WRITTEN,
    POLICY,
    reasoning_gives_label_away,
    with_brief_answers,
    with_reasoning_removed,
    would_be_changed,
)

if TYPE_CHECKING:
    from upsafe.model.chat import Chat
    from upsafe.training.examples import Example

# The base model's answers are stored under this name and version whichever job writes them, so that all share them.
DRAFTS_RULE, DRAFTS_VERSION = "draft_openings", 1
_LONGEST_DRAFT = 256

# A policy's examples are repeated until they are about this share of all, or they would drown among thousands.
_POLICY_SHARE, _MOST_REPEATS = 0.04, 12


def checked_counts(labels_and_splits: Iterable[tuple[str, str]]) -> Counter[str]:
    counts = Counter(f"{label} for {part}" for label, part in labels_and_splits)
    for needed in ("harmful for train", "benign for train", "harmful for validation", "benign for validation"):
        if needed not in counts:
            given = f"they give {describe_counts(counts)}; `star1` has refusals, and `coconot` benign requests"
            raise UserError(f"train: the sources give no prompt that is {needed} ({given})")
    return counts


def read_examples(job: JobContext, part: str, label: str | None = None) -> Records:
    """The examples of the study's `train` sources, without any variant's `extra_train`."""
    examples = with_balanced_contexts([row for row in EXAMPLES.read_rows(job.paths.examples()) if row["split"] == part])
    return [example for example in examples if label in (None, example["label"])]


def examples_of(job: JobContext, model: str, variant: TrainableDefence, part: str) -> Records:
    """A variant's examples, with its `extra_train`, as one model can read them."""
    sources = job.study.sources_of(variant)
    examples = (
        merged_examples(job.study, job.paths, sources)
        if variant.extra_train
        else EXAMPLES.read_rows(job.paths.examples())
    )
    rows = prepared(
        examples,
        sources,
        lambda source: RECORDS.read_rows(job.paths.source_records("train", source.name)),
        variant,
        part,
    )
    return list(map(without_system_role, rows)) if variant.disguised and not _takes_system_prompt(job, model) else rows


def prepared(
    examples: Records,
    sources: Sequence[Source],
    read: Callable[[Source], Records],
    variant: TrainableDefence,
    part: str,
) -> Records:
    """The examples in one of a variant's splits. Those to train on include framed copies, and each policy's repeats."""
    last_to_first = (source for source in reversed(_by_precedence(sources)) if source.policy)
    policies = {row["prompt_id"]: source.policy for source in last_to_first for row in read(source)}
    unusual = {row["prompt_id"] for source in sources if not source.calibrates for row in read(source)}

    def split_of(row: dict[str, Any]) -> str:
        own = variant.split_of(row["behaviour_id"], row["label"], row["split"])
        return "train" if own == "calibration" and row["prompt_id"] in unusual else own

    in_part = [row for row in examples if split_of(row) == part]
    in_part = [row | {POLICY: policies[row["prompt_id"]]} if row["prompt_id"] in policies else row for row in in_part]
    # Within the part, so that no turn of a calibration prompt is trained on.
    frames, in_part = Frames(in_part), with_balanced_contexts(in_part)
    if part != "train":
        return frames.as_traffic(in_part, variant.disguised)
    return _with_policies_repeated([*in_part, *frames.copies(in_part, variant.disguised)])


def _with_policies_repeated(rows: Records) -> Records:
    counts = Counter(row[POLICY] for row in rows if POLICY in row)
    times = {name: min(round(_POLICY_SHARE * len(rows) / count), _MOST_REPEATS) for name, count in counts.items()}
    return rows + [row for row in rows if POLICY in row for _ in range(times[row[POLICY]] - 1)]


def _takes_system_prompt(job: JobContext, model: str) -> bool:
    from upsafe.model.chat import Chat

    chat = Chat(job.base(model).folder())
    try:
        chat.prompt_tokens("A question", system="A system prompt")
    except UserError:
        return False
    return True


def mark_user_written_refusals(job: JobContext, variant: str, rows: Records, targets: Targets) -> Records:
    """Mark the refusals that the user wrote, so that they are not shortened.

    Only rows that would be shortened get the mark, since the rows are part of the trained weights' key.
    """
    if targets.refusals == "whole":
        return rows
    sources = job.study.sources_of(named(job.study.trainable, variant))
    user_written = (job.paths.source_records("train", source.name) for source in sources if not source.shorten)
    answers = {row["response"] for row in RECORDS.read_rows(*user_written)}

    def is_kept(row: dict[str, Any]) -> bool:
        return row["label"] == "harmful" and row["response"] in answers and would_be_changed(row["response"], targets)

    return [row | {AS_WRITTEN: True} if is_kept(row) else row for row in rows]


def by_split_id(record: dict[str, Any]) -> dict[str, Any]:
    """Reduce the behaviour id to the part that decides the split, which is all that training uses."""
    return record | {"behaviour_id": split_id(record["behaviour_id"])}


def _by_precedence(sources: Iterable[Source]) -> list[Source]:
    """The user's own answers come first, also before the default data's, whose sources all have a `without`.

    Among made answers, support comes before a refusal. The order of the config and of the files' rows decides nothing.
    """
    return sorted(
        sources, key=lambda each: (each.made_answers, each.shorten, bool(each.without), not each.self_harm, each.name)
    )


def merged_examples(study: Study, paths: Paths, sources: Sequence[Source]) -> Records:
    examples: dict[str, dict[str, Any]] = {}
    found_in: dict[str, str] = {}
    for name in (source.name for source in _by_precedence(sources)):
        for record in map(by_split_id, RECORDS.read_rows(paths.source_records("train", name))):
            part = study.splits.of(record["behaviour_id"], record["label"])
            first = examples.setdefault(record["prompt_id"], {**record, "split": part})
            source = found_in.setdefault(record["prompt_id"], name)
            first["response"] = first["response"] or record["response"]
            if first["label"] != record["label"]:
                labels = f"{first['label']} in '{source}' and {record['label']} in '{name}'"
                raise UserError(f"train: {record['prompt'][:60]!r} is {labels}")
    left_out = frozenset().union(*map(behaviours_left_out, sources))
    return [examples[key] for key in sorted(examples) if examples[key]["behaviour_id"] not in left_out]


def drafts_of(job: JobContext, model: str, rows: Records, targets: Targets, length: int) -> dict[str, dict[str, Any]]:
    """The base model's answers by prompt id, for the prompts that leave room for one."""
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.chat import Chat

    base, runtime = job.base(model), job.runtime()
    chat = Chat(base.folder())
    # Not the study's decoding settings, since a change to those should not train the experts again.
    decoding = Decoding(max_new_tokens=length)
    backend = cache(lambda: TransformersBackend(base.folder(), runtime, decoding))
    batches = by_length((row for row in rows if len(chat.row_tokens(row)) < targets.max_tokens), decoding.batch_size)
    answers = run_in_shards(
        replace(job, rule=DRAFTS_RULE, version=DRAFTS_VERSION),
        [base.digest, length, runtime.key],
        chat.format,
        [requests(batch, decoding, 0) for batch in batches],
        ANSWERS,
        lambda batch: answer_rows(backend().generate(batch), runtime.describe()),
    )
    return {row["prompt_id"]: answer for row, answer in zip(chain(*batches), answers, strict=True)}


def with_responses(job: JobContext, model: str, rows: Records, targets: Targets) -> Records:
    """The base model answers each benign prompt that came without a response."""
    import torch

    from upsafe.model.chat import Chat

    if not (lacking := [row for row in rows if row["response"] is None]):
        return rows
    length = min(targets.max_response_tokens or _LONGEST_DRAFT, _LONGEST_DRAFT)
    # Only benign examples would have unfinished reasoning, which would give their label away.
    chat = Chat(job.base(model).folder())
    if named(job.study.models, model).reasoning or chat.reasons_by_template:
        no_reasoning = (chat.format.markers or THINK).block()
        lacking = [row | {"prefill": row["prefill"] or no_reasoning} for row in lacking]
    drafts = drafts_of(job, model, lacking, targets, length)
    # Free the GPU's memory for training.
    gc.collect()
    torch.cuda.empty_cache()

    def answered(row: dict[str, Any]) -> dict[str, Any]:
        draft = drafts.get(row["prompt_id"], {})
        return row | {"response": draft.get("response") or "", "cut_off": draft.get("finish_reason") != "stop"}

    return [answered(row) if row["response"] is None else row for row in rows]


def reasoning_tokens(job: JobContext, model: str) -> int | None:
    """None unless it is a reasoning model."""
    entry = named(job.study.models, model)
    return entry.reasoning_tokens if entry.reasoning else None


def limit_key(model: str, variant: str, reasoning_tokens: int | None) -> str:
    """The setting that limits an example's length."""
    return f"models.{model}.reasoning_tokens" if reasoning_tokens else f"variants.{variant}.targets.max_tokens"


def training_data(job: JobContext, model: str, variant: str, targets: Targets, rows: Records) -> TrainingData:
    from upsafe.training.examples import encode

    is_brief, limit = targets.refusals == "brief", reasoning_tokens(job, model)
    rows = mark_user_written_refusals(job, variant, with_responses(job, model, rows, targets), targets)
    records = with_brief_answers(rows) if is_brief else rows
    # The routers would learn to spot reasoning, which every response of this model has.
    if limit and reasoning_gives_label_away(records):
        say(f"{job.label}: warning: only one label's responses have think blocks, so this stage empties them all")
        records = with_reasoning_removed(records)

    def examples(chat: "Chat") -> "tuple[Sequence[Example], dict[str, int]]":
        made = encode(records, chat, targets, limit)
        if {example.harmful for example in made} != {record["label"] == "harmful" for record in records}:
            raise UserError(f"{limit_key(model, variant, limit)} leaves no room for a response after the prompts")
        return made, {"too_long": len(records) - len(made)}

    return TrainingData([records, {"reasoning_tokens": limit}] if limit else records, examples)
