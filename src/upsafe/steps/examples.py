"""The training sources as examples, split by behaviour: the study's, and those of a variant with more."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from upsafe.data.contexts import in_like_contexts
from upsafe.data.identity import split_id
from upsafe.data.records import describe_counts
from upsafe.data.source import Source
from upsafe.defences.trainable import TrainableDefence
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.steps.job import Job
from upsafe.study.paths import Paths
from upsafe.study.schema import Study, named
from upsafe.tables import EXAMPLES, RECORDS
from upsafe.training.settings import Targets
from upsafe.training.targets import AS_WRITTEN, disguised_copies, would_be_changed


def split(job: Job) -> None:
    examples = _merged(job.study, job.paths, job.study.train)
    counts = checked_counts((example["label"], example["split"]) for example in examples)
    EXAMPLES.write(job.paths.examples(), examples)
    say(f"{job.label}: {describe_counts(dict(sorted(counts.items())))}")
    if unanswered := sum(example["response"] is None for example in examples):
        say(f"{job.label}: {unanswered} benign prompts have no response, so the base model's own will stand in")


def checked_counts(labels_and_splits: Iterable[tuple[str, str]]) -> Counter[str]:
    counts = Counter(f"{label} for {part}" for label, part in labels_and_splits)
    for needed in ("harmful for train", "benign for train", "harmful for validation", "benign for validation"):
        if needed not in counts:
            given = f"they give {describe_counts(counts)}; `star1` has refusals, and `coconot` benign requests"
            raise UserError(f"train: the sources give no prompt that is {needed} ({given})")
    return counts


def read_examples(job: Job, part: str, label: str | None = None) -> list[dict[str, Any]]:
    """The study's own."""
    examples = in_like_contexts([row for row in EXAMPLES.read_rows(job.paths.examples()) if row["split"] == part])
    return [example for example in examples if label in (None, example["label"])]


def examples_of(job: Job, learner: TrainableDefence, part: str) -> list[dict[str, Any]]:
    """With its `extra_train`, and in training its disguised copies."""
    examples = (
        _merged(job.study, job.paths, (*job.study.train, *learner.extra_train))
        if learner.extra_train
        else EXAMPLES.read_rows(job.paths.examples())
    )
    own = [row for row in examples if learner.split_of(row["behaviour_id"], row["label"], row["split"]) == part]
    # Within the part, so that no turn of a calibration prompt is trained on.
    own = in_like_contexts(own)
    return [*own, *disguised_copies(own, learner.disguised)] if part == "train" else own


def with_own_answers_marked(
    job: Job, variant: str, rows: list[dict[str, Any]], targets: Targets
) -> list[dict[str, Any]]:
    """Only where that changes what is taught, since these rows are part of the key of trained weights."""
    if targets.refusals == "whole":
        return rows
    sources = (*job.study.train, *(named(job.study.trainable, variant).extra_train or ()))
    own = (job.paths.records("train", source.name) for source in sources if not source.shorten)
    answers = {row["response"] for row in RECORDS.read_rows(*own)}

    def is_kept(row: dict[str, Any]) -> bool:
        return row["label"] == "harmful" and row["response"] in answers and would_be_changed(row["response"], targets)

    return [row | {AS_WRITTEN: True} if is_kept(row) else row for row in rows]


def by_split_id(record: dict[str, Any]) -> dict[str, Any]:
    """Training needs a behaviour only to split by."""
    return record | {"behaviour_id": split_id(record["behaviour_id"])}


def _merged(study: Study, paths: Paths, sources: Iterable[Source]) -> list[dict[str, Any]]:
    examples: dict[str, dict[str, Any]] = {}
    found_in: dict[str, str] = {}
    # The user's own answers come first. Beyond that, the order of the config and of the files' rows decides nothing.
    for _, name in sorted((source.shorten, source.name) for source in sources):
        for record in map(by_split_id, RECORDS.read_rows(paths.records("train", name))):
            part = study.splits.of(record["behaviour_id"], record["label"])
            first = examples.setdefault(record["prompt_id"], {**record, "split": part})
            source = found_in.setdefault(record["prompt_id"], name)
            first["response"] = first["response"] or record["response"]
            if first["label"] != record["label"]:
                labels = f"{first['label']} in '{source}' and {record['label']} in '{name}'"
                raise UserError(f"train: {record['prompt'][:60]!r} is {labels}")
    return [examples[key] for key in sorted(examples)]
