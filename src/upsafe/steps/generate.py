"""Answering every benchmark and attack under one condition."""

from upsafe.attacks.search import Search
from upsafe.progress import say
from upsafe.steps.job import Job
from upsafe.steps.respondent import CachedGenerator, bundle_of
from upsafe.steps.rows import groups_of
from upsafe.steps.search import searched
from upsafe.tables import GENERATIONS


def generate_responses(job: Job, model: str, name: str) -> None:
    condition = job.study.condition_of(model, name)
    groups, bundle = list(groups_of(job.study, job.paths, condition)), bundle_of(job, model, condition.variant)
    if bundle and bundle.calibration and condition.knob:
        for rows in (rows for attack, rows in groups if attack is None):
            decoding = job.study.decoding_on(rows[0]["benchmark"])
            for warning in bundle.calibration.warnings(decoding, [row["prefill"] for row in rows]):
                say(f"{job.label}: warning: on {rows[0]['benchmark']}, {warning}")
    respondent = CachedGenerator(job, model, condition)
    answered = respondent.answer(*(rows for attack, rows in groups if not isinstance(attack, Search)))
    splitter = respondent.splitter(answered)
    for attack, rows in groups:
        if isinstance(attack, Search):
            answered += searched(job, model, condition.variant, attack, rows, respondent, splitter)
    keys = condition.keys(model) | {"queries": None}
    whole = (keys | row | {"answer_start": splitter.answer_start(row)} for row in answered)
    GENERATIONS.write(job.paths.generations(model, name), whole)
