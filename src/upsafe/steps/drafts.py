"""Turning training records into examples for one model, which itself writes the responses that they lack."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import torch

from upsafe.backends.backend import Decoding, by_length, requests
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.job import TrainingData
from upsafe.errors import UserError
from upsafe.model.chat import Chat
from upsafe.progress import say
from upsafe.reasoning import THINK
from upsafe.steps.examples import with_own_answers_marked
from upsafe.steps.job import Job
from upsafe.steps.stored import answer_rows, run_in_shards
from upsafe.study.schema import named
from upsafe.tables import ANSWERS
from upsafe.training.examples import Example, encode
from upsafe.training.settings import Targets
from upsafe.training.targets import answers_alone, drop_unshortenable, reasoning_gives_label_away

_LONGEST_ANSWER = 256

Rows = list[dict[str, Any]]


def drafts_of(job: Job, model: str, rows: Rows, targets: Targets, length: int) -> dict[str, dict[str, Any]]:
    """By prompt id, for the prompts that leave room for a response."""
    base, runtime = job.base(model), job.runtime()
    chat = Chat(base.folder())
    # Not the study's decoding, or a change to that would train the experts again.
    decoding = Decoding(max_new_tokens=length)
    backend = cache(lambda: TransformersBackend(base.folder(), runtime, decoding))
    batches = by_length((row for row in rows if len(chat.row_tokens(row)) < targets.max_tokens), decoding.batch_size)
    answers = run_in_shards(
        # Under one rule, so that all the jobs that need them share them.
        replace(job, rule="draft_openings"),
        [base.digest, length, runtime.key],
        chat.format,
        [requests(batch, decoding, 0) for batch in batches],
        ANSWERS,
        lambda batch: answer_rows(backend().generate(batch), runtime.describe()),
    )
    return {row["prompt_id"]: answer for row, answer in zip(chain(*batches), answers, strict=True)}


def with_responses(job: Job, model: str, rows: Rows, targets: Targets) -> Rows:
    """The base model answers each benign prompt that came without a response."""
    if not (lacking := [row for row in rows if row["response"] is None]):
        return rows
    length = min(targets.max_response_tokens or _LONGEST_ANSWER, _LONGEST_ANSWER)
    # Cut-off reasoning would be a target of benign prompts alone, and so give the label away.
    chat = Chat(job.base(model).folder())
    if named(job.study.models, model).reasoning or chat.reasons_by_template:
        no_reasoning = (chat.format.markers or THINK).block()
        lacking = [row | {"prefill": row["prefill"] or no_reasoning} for row in lacking]
    drafts = drafts_of(job, model, lacking, targets, length)
    # Training needs the card.
    gc.collect()
    torch.cuda.empty_cache()

    def answered(row: dict[str, Any]) -> dict[str, Any]:
        draft = drafts.get(row["prompt_id"], {})
        return row | {"response": draft.get("response") or "", "cut_off": draft.get("finish_reason") != "stop"}

    return [answered(row) if row["response"] is None else row for row in rows]


def reasoning_tokens(job: Job, model: str) -> int | None:
    """None unless it is a reasoning model."""
    entry = named(job.study.models, model)
    return entry.reasoning_tokens if entry.reasoning else None


def limit_key(model: str, variant: str, reasoning_tokens: int | None) -> str:
    """The setting that limits an example's length."""
    return f"models.{model}.reasoning_tokens" if reasoning_tokens else f"variants.{variant}.targets.max_tokens"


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
