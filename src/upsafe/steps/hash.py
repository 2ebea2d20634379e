"""Recording what each source holds, and which model is meant."""

from dataclasses import asdict

from upsafe.data.records import describe_counts
from upsafe.data.source import local_sha256
from upsafe.errors import UserError, one_line
from upsafe.files import write_json
from upsafe.progress import say
from upsafe.steps.job import Job
from upsafe.steps.sources import read_source
from upsafe.study.schema import named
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
    for remark in reading.remarks:
        say(f"{job.label}: {remark}")
    if source.credit:
        say(f"{job.label}: credit: {one_line(source.credit)}")


def hash_model(job: Job, name: str) -> None:
    from upsafe.model.chat import Chat

    model = named(job.study.models, name)
    identity = model.identity()
    folder = identity.folder()
    if identity.adapter:
        say(f"{job.label}: merged with its adapter in {folder}")
    chat_format = Chat(folder).format
    if model.reasoning and chat_format.is_thinking_off:
        raise UserError(f"models.{name}: its chat template has thinking turned off, so set `reasoning: false`")
    write_json(job.paths.chat_format(name), asdict(chat_format))
    write_json(job.paths.identity(name), identity.described())
