"""The records that a study takes from a source."""

from upsafe.conversation import asked_in
from upsafe.data.identity import sample_order
from upsafe.data.records import Reading, describe_counts, read_records
from upsafe.data.responses import read_labelled_source
from upsafe.data.source import Benchmark, Labelled, Source, fetch
from upsafe.errors import UserError
from upsafe.study.paths import DOWNLOADS, STORE
from upsafe.study.schema import Study


def read_source(study: Study, role: str, source: Source) -> Reading:
    """The records that the study uses from a source."""
    file = fetch(source, STORE / DOWNLOADS)
    if isinstance(source, Labelled):
        if not (reading := read_labelled_source(file, source)).records:
            raise UserError(f"{source.location}: the data set is empty ({describe_counts(reading.left_out)})")
    else:
        reading = read_records(file, source, source.location, study.required_fields(role, source))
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
    in_line = sorted({record.behaviour_id for record in reading.records}, key=lambda key: (sample_order(key), key))
    if source.skip >= len(in_line):
        raise UserError(f"source '{source.name}' is empty: `skip` is {source.skip}, and it has {len(in_line)} prompts")
    sampled = set(in_line[source.skip :][: source.limit])
    reading.keep(lambda record: record.behaviour_id in sampled, "beyond the limit")
    return reading


def _check_references(benchmark: Benchmark, reading: Reading) -> None:
    """Answers are checked, and rows counted, by what the user says."""
    references: dict[str, str | None] = {}
    for record in reading.records:
        if references.setdefault(asked_in(vars(record)), record.response) != record.response:
            hint = "put what tells the rows apart into the prompt"
            raise UserError(f"benchmark '{benchmark.name}' has two answers to {record.prompt[:60]!r}; {hint}")
