"""Building the kernels for the study's models and variants."""

from collections.abc import Iterable

from upsafe.files import write_json
from upsafe.kernels.build import build
from upsafe.kernels.shape import ExpertShape
from upsafe.model.runtime import Runtime
from upsafe.model.shape import Shape
from upsafe.progress import say
from upsafe.steps.job import Job
from upsafe.study.needs import tensor_parallel_size
from upsafe.study.plan import kernel_dials
from upsafe.study.schema import Study


def build_kernel(job: Job) -> None:
    study, runtime = job.study, job.runtime()
    layers = kernel_layers(study, [job.base(model.name).shape() for model in study.models], runtime)
    manifest = build(study.kernel.architecture, layers, runtime.device.type, job.store.holds)
    write_json(job.paths.kernel(), manifest)
    say(f"{job.label}: compiled for {manifest['architecture']}; equals the reference on {manifest['checked_on']}")


def kernel_layers(study: Study, models: Iterable[Shape], runtime: Runtime) -> list[tuple[ExpertShape, str]]:
    # A sparse base uses the routing kernels alone, which are built with any layer, so it gets the smallest.
    parts = tensor_parallel_size(study)
    sizes = sorted({(16, 16) if each.sparse_width else (each.hidden, each.intermediate // parts) for each in models})
    return [
        (ExpertShape(*size, n_experts, top_k, rank or None, runtime.precision), gate)
        for size in sizes
        for n_experts, top_k, rank, gate in kernel_dials(study)
    ]
