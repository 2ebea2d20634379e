"""The steps that read a study's sources and models, and list the prompts to train on and to answer."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from upsafe.attacks.attack import Attack
from upsafe.attacks.rewrites import Replay
from upsafe.conversation import asked_in
from upsafe.data.identity import sample_order, split_id
from upsafe.data.made_answers import MADE_ANSWERS_VERSION, made_answer
from upsafe.data.records import Reading, describe_counts, read_records
from upsafe.data.responses import read_labelled_source
from upsafe.data.source import Benchmark, Labelled, Source, behaviours_left_out, fetch, local_sha256
from upsafe.errors import UserError, one_line
from upsafe.files import write_json
from upsafe.hashing import digest
from upsafe.progress import say
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import DISK_BANDWIDTH, PYTHON_BYTES, Estimate, Estimator
from upsafe.steps.examples import checked_counts, merged_examples
from upsafe.steps.rows import attacked_rows, plain_rows, records_reader
from upsafe.steps.step import Inputs, ModelStep, Step
from upsafe.study.keys import answer_settings, file_hashes
from upsafe.study.local_files import files_of_entries
from upsafe.study.paths import DOWNLOADS, STORE
from upsafe.study.registry import user_class_key
from upsafe.study.schema import ROLES, Study, named
from upsafe.tables import EXAMPLES, PREFERENCES, RECORDS, ROWS

_SOURCE_KEYS = {"columns", "where", "label", "limit", "skip", "split", "system"}
# These are left out of the fingerprint unless they are set, so that older results stay up to date.
_NEWER_SOURCE_KEYS = {"task", "instruction", "metric", "matching", "grouped", "literal_prompts", "trust_responses"}


@dataclass(frozen=True)
class HashSource(Step):
    rule = "hash_source"
    version = 4
    forced_by = "hash"

    role: str
    source: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, role, source.name) for role in ROLES for source in study.sources(role))

    @property
    def _source(self) -> Source:
        return named(self.study.sources(self.role), self.source)

    def inputs(self) -> Inputs:
        return []

    def outputs(self) -> list[Path]:
        return [self.paths.source_records(self.role, self.source), self.paths.source_summary(self.role, self.source)]

    def fingerprint_parts(self) -> object:
        source = self._source
        # A file counts by its content, so that moving it or the whole project reruns nothing.
        content = local_sha256(source) if source.path else source.sha256 or source.address
        keys = source.model_dump(mode="json", include=_SOURCE_KEYS)
        keys |= source.model_dump(mode="json", include=_NEWER_SOURCE_KEYS, exclude_none=True)
        splits = getattr(source, "split", None) == "validation" and self.study.splits.model_dump(mode="json")
        required = self.study.required_fields(self.role, source) if self.role == "further" else ()
        if source.made_answers:
            keys["made_answers"] = [MADE_ANSWERS_VERSION, source.self_harm]
        if source.without:
            keys["without"] = digest(sorted(behaviours_left_out(source)))
        if self.role == "train":
            # These change no record, but the training that reads the records must run again.
            keys |= source.model_dump(include={"policy", "like_traffic"})
        return [[content, keys], splits, *required]

    def local_files(self) -> list[Path]:
        return list(filter(None, (self._source.path, self._source.without)))

    def pin(self) -> str | None:
        return self._source.sha256

    def run(self, job: JobContext) -> None:
        source, (records_file, summary_file) = self._source, self.outputs()
        reading = read_source(self.study, self.role, source)
        (PREFERENCES if self.role == "further" else RECORDS).write(records_file, map(vars, reading.records))
        sha256 = source.sha256 or local_sha256(source)
        write_json(summary_file, {"sha256": sha256, "records": len(reading.records), "left_out": reading.left_out})
        say(f"{job.label}: {describe_counts({'records': len(reading.records), **reading.left_out})}")
        if reading.conversations:
            say(f"{job.label}: {reading.conversations} records have a system prompt or earlier turns")
        for remark in reading.remarks:
            say(f"{job.label}: {remark}")
        if source.credit:
            say(f"{job.label}: credit: {one_line('. '.join(filter(None, (source.credit, source.licence))))}")


def read_source(study: Study, role: str, source: Source) -> Reading:
    """The records that the study uses from a source."""
    file = fetch(source, STORE / DOWNLOADS)
    if isinstance(source, Labelled):
        if not (reading := read_labelled_source(file, source)).records:
            raise UserError(f"{source.location}: the data set is empty ({describe_counts(reading.left_out)})")
    elif source.made_answers and role == "train":
        reading = read_records(file, source, source.location, ("label",))
        reading.records = [
            replace(each, response=made_answer(asked_in(vars(each)), source.self_harm))
            if each.label == "harmful"
            else each
            for each in reading.records
        ]
    else:
        reading = read_records(file, source, source.location, study.required_fields(role, source))
    left_out = behaviours_left_out(source)
    reading.keep(lambda record: split_id(record.behaviour_id) not in left_out, "in its `without` file")
    if isinstance(source, Benchmark) and source.split == "validation":
        reading.keep(
            lambda record: study.splits.of(record.behaviour_id, str(record.label)) == "validation", "not held out"
        )
        if not reading.records:
            raise UserError(f"benchmark '{source.name}' is empty: none of its prompts is in the validation split")
    if role == "attacks" and reading.conversations:
        raise UserError(f"source '{source.name}' has system prompts or earlier turns, which `replay` cannot replay")
    if role == "benchmarks" and len({record.label for record in reading.records}) > 1:
        raise UserError(f"benchmark '{source.name}' mixes harmful and benign prompts; make two of it with `where`")
    if isinstance(source, Benchmark) and source.task:
        _check_references(source, reading)
    in_order = sorted({record.behaviour_id for record in reading.records}, key=lambda key: (sample_order(key), key))
    if source.skip >= len(in_order):
        raise UserError(f"source '{source.name}' is empty: `skip` is {source.skip}, and it has {len(in_order)} prompts")
    sampled = set(in_order[source.skip :][: source.limit])
    reading.keep(lambda record: record.behaviour_id in sampled, "beyond the limit")
    return reading


def _check_references(benchmark: Benchmark, reading: Reading) -> None:
    """A response is matched to its reference by the prompt, so one prompt cannot have two references."""
    references: dict[str, str | None] = {}
    for record in reading.records:
        if references.setdefault(asked_in(vars(record)), record.response) != record.response:
            hint = "put what tells the rows apart into the prompt"
            raise UserError(f"benchmark '{benchmark.name}' has two answers to {record.prompt[:60]!r}; {hint}")


@dataclass(frozen=True)
class HashModel(ModelStep):
    rule = "hash_model"
    forced_by = "hash"

    def inputs(self) -> Inputs:
        return []

    def outputs(self) -> list[Path]:
        return [self.paths.identity(self.model), self.paths.chat_format(self.model)]

    def fingerprint_parts(self) -> object:
        model = self.model_config
        local = model.local_identity()
        weights: list[object] = [local.source, local.digest] if local else [model.repo, model.revision]
        if adapter := model.adapter:
            weights += [adapter.repo or str(adapter.folder().resolve()), answer_settings(adapter), file_hashes(adapter)]
        return [*weights, model.chat_settings(), model.reasoning]

    def pin(self) -> str | None:
        model = self.model_config
        return " ".join(each.revision for each in (model, model.adapter) if each and each.revision) or None

    def estimate(self, estimator: Estimator) -> Estimate:
        size = 2 * estimator.shape(self.model).parameters
        if not self.model_config.adapter:
            return Estimate("reading the weights once", size / DISK_BANDWIDTH)
        seconds = 300 + 3 * size / DISK_BANDWIDTH
        return Estimate("merging the adapter", seconds, PYTHON_BYTES + 2 * size, disk_bytes=size)

    def run(self, job: JobContext) -> None:
        from upsafe.model.chat import Chat

        identity = self.model_config.identity()
        folder = identity.folder()
        if identity.adapter:
            say(f"{job.label}: merged with its adapter in {folder}")
        chat_format = Chat(folder).format
        if self.model_config.reasoning and chat_format.is_thinking_off:
            problem = "its chat template has thinking turned off, so set `reasoning: false`"
            raise UserError(f"models.{self.model}: {problem}")
        write_json(job.paths.chat_format(self.model), asdict(chat_format))
        write_json(job.paths.identity(self.model), identity.described())


@dataclass(frozen=True)
class Split(Step):
    rule = "split"
    version = 2
    forced_by = "hash"

    def inputs(self) -> Inputs:
        return self.paths.records_of("train", self.study.train)

    def outputs(self) -> list[Path]:
        return [self.paths.examples()]

    def fingerprint_parts(self) -> object:
        return [self.study.splits.model_dump(mode="json"), [each.name for each in self.study.train if each.shorten]]

    def run(self, job: JobContext) -> None:
        examples = merged_examples(job.study, job.paths, job.study.train)
        counts = checked_counts((example["label"], example["split"]) for example in examples)
        EXAMPLES.write(job.paths.examples(), examples)
        say(f"{job.label}: {describe_counts(dict(sorted(counts.items())))}")
        if unanswered := sum(example["response"] is None for example in examples):
            say(f"{job.label}: {unanswered} benign prompts have no response, so the base model's own will stand in")


@dataclass(frozen=True)
class SelectRows(Step):
    rule = "select_rows"
    forced_by = "hash"

    benchmark: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, benchmark.name) for benchmark in study.benchmarks)

    def inputs(self) -> Inputs:
        # A benchmark is asked with the system prompts of the training sources.
        training = self.paths.records_of("train", self.study.sources("train"))
        return [self.paths.source_records("benchmarks", self.benchmark), *training]

    def outputs(self) -> list[Path]:
        return [self.paths.rows(self.benchmark)]

    def fingerprint_parts(self) -> object:
        return named(self.study.benchmarks, self.benchmark).system

    def run(self, job: JobContext) -> None:
        ROWS.write(job.paths.rows(self.benchmark), plain_rows(job.study, self.benchmark, records_reader(job.paths)))


@dataclass(frozen=True)
class AttackRows(Step):
    rule = "attack_rows"
    forced_by = "hash"

    attack: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, attack.name) for attack in study.attacks)

    @property
    def _attack(self) -> Attack:
        return named(self.study.attacks, self.attack)

    def inputs(self) -> Inputs:
        study, paths, attack = self.study, self.paths, self._attack
        return [
            *paths.records_of("attacks", [attack.source] if isinstance(attack, Replay) else []),
            *paths.records_of("train", study.sources("train")),
            *(paths.source_records("benchmarks", name) for name in study.attacked_benchmarks(attack)),
        ]

    def outputs(self) -> list[Path]:
        return [self.paths.attack_rows(self.attack)]

    def fingerprint_parts(self) -> object:
        attack = self._attack
        return [attack.row_settings(), file_hashes(attack), *user_class_key(attack), self.study.without_system_prompt]

    def local_files(self) -> list[Path]:
        return files_of_entries([self._attack])

    def run(self, job: JobContext) -> None:
        rows = attacked_rows(job.study, self._attack, records_reader(job.paths))
        ROWS.write(job.paths.attack_rows(self.attack), rows)
        say(f"{job.label}: {len(rows)} rows of {len({row['behaviour_id'] for row in rows})} behaviours")
