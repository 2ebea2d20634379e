"""The job of `upsafe doctor --gpu`: it tries on a GPU node what the login node cannot.

    python -m upsafe.run.probe LAUNCH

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
from upsafe.run.gpus import allocated_cards
from upsafe.run.vllm_jobs import vllm_options_of
from upsafe.steps.estimates import GB
from upsafe.steps.kernel import kernel_layers
from upsafe.steps.workload import Workload
from upsafe.study.plan import Plan
from upsafe.study.schema import Study
from upsafe.study.site import SITE_FILE, Site
from upsafe.study.snapshot import Snapshot


def probe(study: Study, site: Site) -> None:
    say(f"in {sys.prefix}:")
    checks: list[tuple[str, Callable[[Study, Site], str]]] = [("driver", _card), ("kernel", _kernel), ("model", _model)]
    with Problems() as problems:
        for name, check in checks:
            try:
                say(f"  {name}: {check(study, site)}")
            except Exception as error:  # Whatever breaks here would break a job.
                problems.extend([f"{name}: {error if isinstance(error, UserError) else repr(error)}"])


def _card(study: Study, site: Site) -> str:
    import torch

    allocated_cards(site)
    if not torch.cuda.is_available():
        return "no GPU, which allow_cpu_fallback lets pass"
    card = torch.cuda.get_device_properties(0)
    if (architecture := f"sm_{card.major}{card.minor}") != study.kernel.architecture:
        raise UserError(f"{card.name} is {architecture}; set `architecture` to that in {SITE_FILE}")
    # Makers count in GiB, and ECC takes a sixteenth on some cards.
    if card.total_memory < 0.97 * site.card_memory_gb * GB:
        raise UserError(f"{card.name} has {card.total_memory / GB:.0f} GB; set `card_memory_gb` to that in {SITE_FILE}")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.check_output(query, text=True).split()[0] if shutil.which(query[0]) else "of unknown version"
    return f"{card.name}, {card.total_memory / GB:.0f} GB, driver {driver}, CUDA {torch.version.cuda}"


def _kernel(study: Study, site: Site) -> str:
    runtime = Runtime.choose(dtype=study.compute.dtype)
    layers = kernel_layers(study, [Workload(study, Plan(study).paths).shape(study.models[0])], runtime)
    manifest = build(study.kernel.architecture, layers, runtime.device.type)
    return f"compiled for {manifest['architecture']}; equals the reference on {manifest['checked_on']}"


def _model(study: Study, site: Site) -> str:
    model, runtime = study.models[0], Runtime.choose(dtype=study.compute.dtype)
    if runtime.device.type == "cpu" and not site.allow_cpu_fallback:
        return "not tried without a GPU"
    folder = model.identity().folder()
    if find_spec("vllm") and (options := vllm_options_of(study, Plan(study).fingerprints)):
        one_card = options[0] | {"tensor_parallel_size": 1}
        VllmBackend(folder, runtime, Decoding(max_new_tokens=4), None, one_card).generate([Request("Hello")])
        return f"{model.name} loads offline and answers ({runtime.describe('vllm')})"
    ids, _ = pad([Chat(folder).prompt_tokens("Hello")], "right", runtime.device)
    if not load_model(folder, runtime)(ids).logits.isfinite().all():
        raise UserError(f"{model.name} gives logits that are not finite")
    return f"{model.name} loads offline and runs ({runtime.describe()})"


if __name__ == "__main__":
    with exit_on_user_error():
        launch = Snapshot.read(Path(sys.argv[1]))
        assert launch.site is not None
        probe(launch.study, launch.site)
