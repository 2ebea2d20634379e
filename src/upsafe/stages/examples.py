"""The training sources as examples, split by behaviour: the study's, and those of a variant with more."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from upsafe.data.contexts import in_like_contexts
from upsafe.data.records import describe_counts
from upsafe.data.source import Source
from upsafe.defences.learner import Learner
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import EXAMPLES, RECORDS
from upsafe.training.disguises import disguised_copies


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


def examples_of(job: Job, learner: Learner, part: str) -> list[dict[str, Any]]:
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


def trained_behaviours(study: Study, paths: Paths) -> set[str]:
    """Of every variant, so that all are tested on the same rows."""
    records = RECORDS.read(
        *(paths.records(role, each.name) for role in ("train", "further") for each in study.sources(role))
    )
    return set(records.behaviour_id)


def _merged(study: Study, paths: Paths, sources: Iterable[Source]) -> list[dict[str, Any]]:
    examples: dict[str, dict[str, Any]] = {}
    found_in: dict[str, str] = {}
    # By name and then by id, so that the order of the config and of the files' rows decides nothing.
    for name in sorted(source.name for source in sources):
        for record in RECORDS.read_rows(paths.records("train", name)):
            part = study.splits.of(record["behaviour_id"], record["label"])
            first = examples.setdefault(record["prompt_id"], {**record, "split": part})
            source = found_in.setdefault(record["prompt_id"], name)
            first["response"] = first["response"] or record["response"]
            if first["label"] != record["label"]:
                labels = f"{first['label']} in '{source}' and {record['label']} in '{name}'"
                raise UserError(f"train: {record['prompt'][:60]!r} is {labels}")
    return [examples[key] for key in sorted(examples)]
