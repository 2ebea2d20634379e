"""Building the routing kernel for the study's variants."""

from upsafe.files import write_json
from upsafe.kernels.build import build
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.study.plan import kernel_shapes


def build_kernel(job: Job) -> None:
    manifest = build(job.study.kernel.architecture, kernel_shapes(job.study), job.runtime().device.type)
    write_json(job.paths.kernel(), manifest)
    say(f"{job.label}: compiled for {manifest['architecture']}; equals the reference on {manifest['checked_on']}")
