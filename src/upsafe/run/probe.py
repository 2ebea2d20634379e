"""The job of `upsafe doctor --gpu`: the checks that need a GPU node.

    python -m upsafe.run.probe SNAPSHOT

This runs once in each of the jobs' environments, so it imports nothing that only the driver's has.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.vllm import VllmBackend
from upsafe.errors import Problems, UserError, exit_on_user_error
from upsafe.kernels.build import build
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_model
from upsafe.model.runtime import Runtime
from upsafe.progress import say
from upsafe.run.gpus import allocated_gpus
from upsafe.steps.estimates import GB
from upsafe.steps.generate import BuildKernel
from upsafe.steps.plan import Plan
from upsafe.steps.workload import Workload
from upsafe.study.schema import Study
from upsafe.study.site import SITE_FILE, Site
from upsafe.study.snapshot import Snapshot


def probe(study: Study, site: Site) -> None:
    say(f"in {sys.prefix}:")
    checks: list[tuple[str, Callable[[Study, Site], str]]] = [("driver", _gpu), ("kernel", _kernel), ("model", _model)]
    with Problems() as problems:
        for name, check in checks:
            try:
                say(f"  {name}: {check(study, site)}")
            except Exception as error:  # Whatever breaks here would break a job.
                problems.extend([f"{name}: {error if isinstance(error, UserError) else repr(error)}"])


def _gpu(study: Study, site: Site) -> str:
    import torch

    allocated_gpus(site)
    if not torch.cuda.is_available():
        return "no GPU, which allow_cpu_fallback lets pass"
    gpu = torch.cuda.get_device_properties(0)
    if (architecture := f"sm_{gpu.major}{gpu.minor}") != study.kernel.architecture:
        raise UserError(f"{gpu.name} is {architecture}; set `architecture` to that in {SITE_FILE}")
    # Makers count in GiB, and ECC takes a sixteenth on some GPUs.
    if gpu.total_memory < 0.97 * site.card_memory_gb * GB:
        raise UserError(f"{gpu.name} has {gpu.total_memory / GB:.0f} GB; set `card_memory_gb` to that in {SITE_FILE}")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.check_output(query, text=True).split()[0] if shutil.which(query[0]) else "of unknown version"
    return f"{gpu.name}, {gpu.total_memory / GB:.0f} GB, driver {driver}, CUDA {torch.version.cuda}"


def _kernel(study: Study, site: Site) -> str:
    runtime = Runtime.choose(dtype=study.compute.dtype)
    result = "this study uses none"
    for step in BuildKernel.jobs(study):
        shapes = step.expert_shapes([Workload(study, step.paths).shape(study.models[0])], runtime.precision)
        manifest = build(study.kernel.architecture, step.method, shapes, runtime.device.type)
        result = f"compiled for {manifest['architecture']}; equals the reference on {manifest['checked_on']}"
    return result


def _model(study: Study, site: Site) -> str:
    model, runtime = study.models[0], Runtime.choose(dtype=study.compute.dtype)
    if runtime.device.type == "cpu" and not site.allow_cpu_fallback:
        return "not tried without a GPU"
    folder, plan = model.identity().folder(), Plan(study)
    if find_spec("vllm") and (options := plan.vllm_options(plan.steps)):
        one_gpu = options[0] | {"tensor_parallel_size": 1}
        VllmBackend(folder, runtime, Decoding(max_new_tokens=4), None, one_gpu).generate([Request("Hello")])
        return f"{model.name} loads offline and answers ({runtime.describe('vllm')})"
    ids, _ = pad([Chat(folder).prompt_tokens("Hello")], "right", runtime.device)
    if not load_model(folder, runtime)(ids).logits.isfinite().all():
        raise UserError(f"{model.name} gives logits that are not finite")
    return f"{model.name} loads offline and runs ({runtime.describe()})"


if __name__ == "__main__":
    with exit_on_user_error():
        snapshot = Snapshot.read(Path(sys.argv[1]))
        assert snapshot.site is not None
        probe(snapshot.study, snapshot.site)
