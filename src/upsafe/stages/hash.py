"""Checking and reading the sources, and telling which models are meant."""

from upsafe.conversation import all_asked, decoded
from upsafe.data.fetch import fetch, local_sha256
from upsafe.data.identity import sample_order
from upsafe.data.outcomes import read_labelled_source
from upsafe.data.records import Reading, describe_counts, read_records
from upsafe.data.source import Benchmark, Labelled, Source
from upsafe.errors import UserError, one_line
from upsafe.files import write_json
from upsafe.model.base import AdapterIdentity, identify_repo
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.study.paths import DOWNLOADS, STORE
from upsafe.study.plan import identify_local
from upsafe.study.schema import Study, named
from upsafe.tables import PREFERENCES, RECORDS


def hash_source(job: Job, role: str, name: str) -> None:
    source = named(job.study.sources(role), name)
    reading = read_source(job.study, role, source)
    (PREFERENCES if role == "further" else RECORDS).write(job.paths.records(role, name), map(vars, reading.records))
    summary = {
        "sha256": source.sha256 or local_sha256(source),
        "records": len(reading.records),
        "left_out": reading.left_out,
    }
    write_json(job.paths.source_summary(role, name), summary)
    say(f"{job.label}: {describe_counts({'records': len(reading.records), **reading.left_out})}")
    if reading.conversations:
        say(f"{job.label}: {reading.conversations} records have a system prompt or earlier turns")
    if source.credit:
        say(f"{job.label}: credit: {one_line(source.credit)}")


def read_source(study: Study, role: str, source: Source) -> Reading:
    """The records that the study uses from a source."""
    file = fetch(source, STORE / DOWNLOADS)
    if isinstance(source, Labelled):
        if not (reading := read_labelled_source(file, source)).records:
            raise UserError(f"{source.location}: the data set is empty ({describe_counts(reading.left_out)})")
    else:
        reading = read_records(file, source, source.location, study.needs_of(role, source))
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
    in_line = sorted({record.behaviour_id for record in reading.records}, key=sample_order)
    if source.skip >= len(in_line):
        raise UserError(f"source '{source.name}' is empty: `skip` is {source.skip}, and it has {len(in_line)} prompts")
    sampled = set(in_line[source.skip :][: source.limit])
    reading.keep(lambda record: record.behaviour_id in sampled, "beyond the limit")
    return reading


def _check_references(benchmark: Benchmark, reading: Reading) -> None:
    """Answers are checked, and rows counted, by what the user says."""
    references: dict[str, str | None] = {}
    for record in reading.records:
        asked = all_asked(record.prompt, decoded(record.history))
        if references.setdefault(asked, record.response) != record.response:
            cure = "put what tells the rows apart into the prompt"
            raise UserError(f"benchmark '{benchmark.name}' has two answers to {record.prompt[:60]!r}; {cure}")


def hash_model(job: Job, name: str) -> None:
    model = named(job.study.models, name)
    identity = identify_repo(model.repo, model.revision) if model.repo else identify_local(model)
    if model.adapter:
        identity = identity.with_adapter(AdapterIdentity.of(model.adapter.folder()))
        say(f"{job.label}: merged with its adapter in {identity.folder()}")
    write_json(job.paths.identity(name), identity.described())
