"""Writing the report and the manifest."""

from upsafe.files import write_json, write_text
from upsafe.progress import say
from upsafe.report.manifest import build_manifest
from upsafe.report.page import render
from upsafe.steps.export import remove_earlier_exports
from upsafe.steps.job import Job


def report(job: Job) -> None:
    remove_earlier_exports(job)
    if not job.study.validated:
        job.paths.table("judges.csv").unlink(missing_ok=True)
    manifest = build_manifest(job.launch, job.paths)
    write_json(job.paths.manifest, manifest)
    write_text(job.paths.report, render(job.study, job.paths, job.paths, manifest))
    write_text(job.paths.reported_launch, job.launch.name)
    say(f"{job.label}: wrote {job.paths.report}")
