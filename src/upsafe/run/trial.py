"""Submitting `probe` as one short GPU job, and waiting for it."""

import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.run.probe import checks_of
from upsafe.run.start import build_environments, download_models
from upsafe.serving.vllm.installation import other_python
from upsafe.slurm.environments import write_job_python
from upsafe.slurm.requests import SlurmRequest
from upsafe.steps.plan import Plan
from upsafe.study.paths import job_name
from upsafe.study.schema import Study
from upsafe.study.site import Site
from upsafe.study.snapshot import export_library, write_snapshot


def try_on_a_gpu(plan: Plan, pinned: Study, site: Site) -> None:
    first = pinned.models[0].name
    download_models(pinned, [job_name("hash_model", first)])
    pythons = [build_environments(plan, site, plan.fingerprints) or sys.executable]
    if plan.vllm_options(plan.fingerprints) and (vllm := other_python()):
        pythons.append(vllm)
    # The scan loads the model too, and a bundle with full experts adds to that.
    (estimate,) = plan.estimates(site, [job_name("scan_layers", first)]).values()
    # Half of all the checks' limits, since a request doubles it.
    seconds = (
        sum(check.seconds for trains in (False, True) for check in checks_of(pinned, trains, not trains).values()) / 2
    )
    request = SlurmRequest.of(
        replace(estimate, gpus=min(2, site.max_cards), seconds=seconds, host_bytes=2 * estimate.host_bytes), site
    )
    log = plan.paths.log("doctor").resolve()
    log.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=site.caches_folder) as folder:
        snapshot = Path(folder, "launch.json")
        write_snapshot(snapshot, pinned, site, plan.fingerprints)
        lines = ["#!/bin/sh", f"export PYTHONPATH={shlex.quote(str(export_library(snapshot)))}", "status=0"]
        for number, python in enumerate(pythons):
            wrapper = write_job_python(Path(folder, f"{number}.sh"), python, site)
            probe = [str(wrapper), "-P", "-m", "upsafe.run.probe", str(snapshot), "generate" if number else "train"]
            lines.append(f"{shlex.join(probe)} || status=1")
        say(f"upsafe: waiting for a job with {' '.join(request.flags())}")
        command = ["sbatch", "--wait", "--quiet", "--job-name=upsafe-doctor", f"--output={log}", *request.flags()]
        run = subprocess.run(command, input="\n".join([*lines, "exit $status", ""]), capture_output=True, text=True)
    if log.is_file():
        say(log.read_text(encoding="utf-8", errors="replace").rstrip())
    if run.returncode:
        raise UserError(f"the GPU job failed; {f'its log is {log}' if log.is_file() else run.stderr}")
