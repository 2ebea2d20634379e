"""The base model's own answers to training prompts: SafeStart's openings, and the responses that a source lacks."""

import gc
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import torch

from upsafe.backends.backend import Decoding, by_length, requests
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.chat import Chat
from upsafe.reasoning import THINK
from upsafe.steps.job import Job
from upsafe.steps.stored import answer_rows, run_in_shards
from upsafe.study.schema import named
from upsafe.tables import ANSWERS
from upsafe.training.settings import Targets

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
