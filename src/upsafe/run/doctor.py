"""The quick checks: `upsafe doctor` makes them for a whole study, and the workflow for the jobs that it will run."""

import os
from collections.abc import Collection
from pathlib import Path

from upsafe.errors import Problems
from upsafe.progress import say
from upsafe.run.preflight import preflight
from upsafe.serving.vllm.installation import PYTHON_VARIABLE, check_glibc
from upsafe.slurm import checks
from upsafe.slurm.environments import BYTES_EACH, Environment
from upsafe.steps.plan import Plan
from upsafe.steps.workload import LargeModel, Workload
from upsafe.study.config import PROJECT
from upsafe.study.lock import Lock
from upsafe.study.site import Site


def examine(plan: Plan, lock: Lock, site: Site | None, jobs: Collection[str], submits: bool = True) -> None:
    """Raise all problems in one error. New pins are added to `lock`, which is not saved."""
    with Problems() as problems:
        preflight(plan, lock, jobs, problems)
        if site is None:
            return
        workload, estimates, to_fetch = Workload(lock.applied_to(plan.study), plan.paths), {}, 0.0
        with problems.noted():
            estimates = plan.estimates(site, jobs)
            to_fetch += BYTES_EACH * sum(not each.is_built for each in environments(plan, site, jobs).values())
            for entry in workload.large_downloads():
                if not _is_downloaded(entry):
                    to_fetch += 2 * workload.shape(entry).parameters
        if (vllm := environments(plan, site, jobs).get("vllm")) and not vllm.is_built:
            with problems.noted():
                check_glibc()
        problems.extend(checks.storage_problems(site, estimates, to_fetch))
        if submits:
            for warning in checks.time_warnings(site, estimates):
                say(f"upsafe: warning: {warning}")
            problems.extend(checks.size_problems(site, estimates))
            problems.extend(checks.slurm_problems(site, estimates))


def environments(plan: Plan, site: Site, jobs: Collection[str]) -> dict[str, Environment]:
    """The environments that upsafe has to build for these jobs."""
    names = ["upsafe", "vllm"] if plan.vllm_options(jobs) and not os.environ.get(PYTHON_VARIABLE) else ["upsafe"]
    return {
        name: Environment(PROJECT / "envs" / f"{name}.yaml", site) for name in names if site.environments == "build"
    }


def _is_downloaded(entry: LargeModel) -> bool:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(str(entry.repo), "config.json", revision=entry.revision)
    return isinstance(config, str) and any(Path(config).parent.glob("*.safetensors"))
