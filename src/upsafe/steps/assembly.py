"""Assembling one τ's rows of a sweep, each from the base model's answer or the dial's touched answer."""

from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING

from upsafe.defences.defence import BASE
from upsafe.defences.gate_only import GateOnly
from upsafe.steps.context import JobContext
from upsafe.steps.rows import Row, batchable_rows
from upsafe.steps.step import Inputs
from upsafe.study.groups import Group
from upsafe.study.schema import Condition, Study
from upsafe.tables import GENERATIONS, PROMPT_SCORES, ROW_KEY

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle

key_of = itemgetter(*ROW_KEY)


def assembly_inputs(study: Study, model: str, condition: Condition) -> Inputs:
    paths, dial = study.paths, study.swept_dial(condition.variant)
    if dial is None:
        return []
    touched = [paths.touched(model, dial.name)] if dial == condition.variant else []
    return [paths.generations(model, BASE.name), paths.scores(model, dial.name), *touched]


def assembled_rows(
    job: JobContext, model: str, condition: Condition, bundle: "Bundle", groups: Sequence[Group]
) -> list[Row]:
    """The condition's rows of these groups, in the base model's order. It runs no model."""
    study, paths, variant, tau = job.study, job.paths, condition.variant, condition.knob
    dial = study.swept_dial(variant)
    assert dial is not None and tau is not None
    bundle.routing.check_taus([tau])
    wanted = {key_of(row) for group in groups for rows in batchable_rows(study, group) for row in rows}
    base = [row for row in GENERATIONS.read_rows(paths.generations(model, BASE.name)) if key_of(row) in wanted]
    scores = [row for row in PROMPT_SCORES.read_rows(paths.scores(model, dial.name)) if row["score"] is not None]
    decisions = bundle.routing.touches(bundle.weights(), [row["score"] for row in scores], tau)
    touched = {key_of(row) for row, is_touched in zip(scores, decisions, strict=True) if is_touched}
    if isinstance(variant, GateOnly):
        # A prompt that leaves no room for an answer gets none from the dial either.
        answers = {key_of(row): row if row["response"] is None else variant.refused(row) for row in base}
    else:
        answers = {key_of(row): row for row in GENERATIONS.read_rows(paths.touched(model, dial.name))}
    return [(answers[key_of(row)] if key_of(row) in touched else row) | condition.keys(model) for row in base]
