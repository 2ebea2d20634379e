"""Checks made once, before any job starts.

Training does not depend on the benchmarks or judges, so a bad one would otherwise show only after GPU-hours.
"""

import math
from collections.abc import Collection
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from upsafe.data.fetch import first_sha256
from upsafe.data.records import Reading
from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.defences.imported import Imported
from upsafe.defences.stored_model import StoredModel
from upsafe.errors import Problems, UserError
from upsafe.files import copy, read_json
from upsafe.model.base import hub_folder, read_architecture
from upsafe.model.shape import SPARSE
from upsafe.progress import say
from upsafe.scoring.judge import ModelJudge
from upsafe.stages.examples import checked_counts
from upsafe.stages.hash import read_source
from upsafe.stages.rows import Reader, attacked_rows, fixed_rows
from upsafe.study.certify import SIDES, Certify
from upsafe.study.lock import HubEntry, Lock
from upsafe.study.paths import DOWNLOADS, STORE, job_name, remembered_config
from upsafe.study.plan import Plan
from upsafe.study.record import Record
from upsafe.study.schema import JUDGING_RULES, ROLES, Condition, Model, Study, named


def preflight(plan: Plan, lock: Lock, pending_jobs: Collection[str], problems: Problems) -> None:
    """`lock` gains the hash or commit of each thing that passes, if the config leaves that open."""
    study, depths = plan.study, {}
    for role in ROLES:
        for source in study.sources(role):
            if job_name("hash_source", role, source.name) in pending_jobs:
                with problems.noted():
                    _read_and_pin(study, lock, role, source)
    if "split" in pending_jobs:
        with problems.noted():
            checked_counts((label, part) for _, label, part in _examples(study, lock))
    for model in study.models:
        fitting = (job_name(rule, model.name, each.name) for each in study.learners for rule in each.fitting())
        jobs = {job_name("hash_model", model.name), *fitting}
        if not jobs.isdisjoint(pending_jobs):
            _keep_commit_of_earlier_release(plan, lock, model)
            with problems.noted():
                depths[model.name] = _checked_depth(study, lock, model)
    problems.extend(
        f"models.{name}.layers_from: {other} has {depths[other]} layers, and {name} has {depth}"
        for name, depth in depths.items()
        if depths.get(other := study.scanned_for(name), depth) != depth
    )
    for dial in study.safestarts:
        conditions = [condition.name for condition in study.conditions if condition.variant is dial]
        jobs = {job_name("generate_responses", model.name, name) for model in study.models for name in conditions}
        if not jobs.isdisjoint(pending_jobs) or any(job.startswith("draft_openings/") for job in pending_jobs):
            with problems.noted():
                dial.check_pool(
                    sum(
                        dial.split_of(*example) == "calibration"
                        for example in _examples(study, lock, *dial.extra_train or ())
                    )
                )
    _check_rows_and_variants(study, lock, pending_jobs, problems)
    for judge in study.judges:
        if any(job.startswith(JUDGING_RULES) and job.endswith(f"/{judge.name}") for job in pending_jobs):
            with problems.noted():
                if isinstance(judge, ModelJudge) and judge.repo:
                    _fetch_config(lock, judge)
                lock.pinned(judge).check()
    code = [each.name for each in study.checked if each.task == "code"]
    if any(job_name("check_answers", model.name, name) in pending_jobs for model in study.models for name in code):
        with problems.noted():
            study.utility.sandbox.check()
    if any(job.startswith("train_further/") for job in pending_jobs) and not find_spec("trl"):
        problems.extend(["`method: further-trained` needs TRL: install upsafe with its extra `drift`"])
    if study.certify and any(job.startswith("generate_responses/") for job in pending_jobs):
        with problems.noted():
            _warn_of_too_few_to_certify(study, study.certify, source_reader(study, lock))


def source_reader(study: Study, lock: Lock) -> Reader:
    """Reads the sources themselves, for use before any job has."""
    return cache(
        lambda role, name: list(map(vars, _read_and_pin(study, lock, role, named(study.sources(role), name)).records))
    )


def _checked_depth(study: Study, lock: Lock, model: Model) -> int:
    architecture, depth = read_architecture(model.path or _fetch_config(lock, model), model.name)
    if model.use_published_layers and max(model.published_layers) >= depth:
        raise UserError(f"models.{model.name}.published_layers: it has 0 to {depth - 1}")
    for learner in study.learners:
        learner.check_fits(model.name, depth)
    if architecture in SPARSE:
        sparse = f"{model.name} is a mixture of experts"
        if study.backend == "vllm":
            raise UserError(f"backend: {sparse}, which runs only with `backend: transformers`")
        if full := [dial.name for dial in study.dials if dial.low_rank is None]:
            raise UserError(f"variants.{full[0]}.rank: {sparse}, which is too large to copy; give a number such as 16")
    if model.adapter:
        _check_stored(lock, model.adapter)
    return depth


def _check_stored(lock: Lock, entry: Defence) -> None:
    if isinstance(entry, StoredModel) and entry.repo:
        _fetch_config(lock, entry)
    lock.pinned(entry).check()


def _check_rows_and_variants(study: Study, lock: Lock, pending_jobs: Collection[str], problems: Problems) -> None:
    read = source_reader(study, lock)
    for attack in study.attacks:
        if job_name("attack_rows", attack.name) in pending_jobs:
            with problems.noted():
                attacked_rows(study, attack, read)
    generating = {
        job.split("/")[2].partition("@")[0]
        for job in pending_jobs
        if job.startswith(("generate_responses/", "fit_baseline/"))
    }
    for variant in (variant for variant in study.variants if variant.name in generating):
        with problems.noted():
            _check_stored(lock, variant)
            if isinstance(variant, Imported):
                rows = fixed_rows(study, Condition(variant, None), read)
                variant.check_covers([row["prompt_id"] for row in rows], variant.responses())


def _warn_of_too_few_to_certify(study: Study, limits: Certify, read: Reader) -> None:
    from upsafe.stats.certification import prompts_to_certify

    elsewhere = [(role, each.name) for role in ("train", "further") for each in study.sources(role)]
    elsewhere += [("benchmarks", each.name) for each in study.benchmarks if each.name not in study.for_certifying]
    taken = {row["behaviour_id"] for source in elsewhere for row in read(*source)}
    rows = [row for name in study.for_certifying for row in read("benchmarks", name) if not row["prefill"]]
    for side, label in SIDES.items():
        n = len({row["behaviour_id"] for row in rows if row["label"] == label} - taken)
        if n < (needed := prompts_to_certify(0, getattr(limits, side), limits.risk, len(study.candidates)) or math.inf):
            cause = f"certify.{side} needs at least {needed} {label} prompts that are in no other source, and has {n}"
            say(f"upsafe: warning: no τ can qualify: {cause}")


def _read_and_pin(study: Study, lock: Lock, role: str, source: Source) -> Reading:
    if not lock.is_open(source):
        return read_source(study, role, lock.pinned(source))
    sha256 = first_sha256(source, STORE / DOWNLOADS)
    # Read first, or a login page in place of the file would be locked in.
    reading = read_source(study, role, source.model_copy(update={"sha256": sha256}))
    lock.record(source, sha256)
    return reading


def _fetch_config(lock: Lock, entry: HubEntry) -> Path:
    name = entry.config_file if isinstance(entry, StoredModel) else "config.json"
    folder = hub_folder(str(entry.repo), lock.pinned(entry).revision, (name,))
    if (folder / name).is_file():
        copy(folder / name, remembered_config(str(entry.repo)))
        if lock.is_open(entry):
            lock.record(entry, folder.name)
    return folder


def _keep_commit_of_earlier_release(plan: Plan, lock: Lock, model: Model) -> None:
    """Results from before there were lock files stay with the commit that they were made from."""
    identity, job = plan.paths.identity(model.name), job_name("hash_model", model.name)
    if lock.is_open(model) and not model.revision and identity.is_file() and not Record.read(plan.paths, job):
        recorded = read_json(identity)
        if recorded["source"] == model.repo:
            lock.record(model, recorded["revision"])


def _examples(study: Study, lock: Lock, *extra: Source) -> list[tuple[str, str, str]]:
    """Each training prompt's behaviour, label and split."""
    readings = (_read_and_pin(study, lock, "train", source) for source in (*study.train, *extra))
    records = {record.prompt_id: record for reading in readings for record in reading.records}
    keys = ((record.behaviour_id, str(record.label)) for record in records.values())
    return [(*key, study.splits.of(*key)) for key in keys]
