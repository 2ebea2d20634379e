"""How a rule's script runs one job: in the right environment, on its GPUs, and with a record of how it went."""

import atexit
import gc
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from upsafe.errors import UserError, exit_on_user_error, one_line, without_secrets
from upsafe.kernels.shape import CACHE_VARIABLE
from upsafe.run.gpus import allocated_gpus, gpu_used, take_gpu_slot
from upsafe.steps.context import JobContext
from upsafe.steps.step import Step
from upsafe.store import Store
from upsafe.study.local_files import hashes_of, watched
from upsafe.study.paths import KERNEL_CACHE, STORE
from upsafe.study.snapshot import LIBRARY_VARIABLE, SNAPSHOT_VARIABLE, VLLM_PYTHON_VARIABLE, JobRecord, Snapshot


def run_job(*steps: type[Step]) -> None:
    """Run the job that the command line names, as `SCRIPT RULE WILDCARD...`, with one of these steps."""
    # Python would spend its last two seconds looking for garbage among the libraries' objects.
    atexit.register(gc.freeze)
    with exit_on_user_error():
        if SNAPSHOT_VARIABLE not in os.environ:
            raise UserError(f"{SNAPSHOT_VARIABLE} is not set; run this through snakemake, without --no-hooks")
        snapshot = Snapshot.read(Path(os.environ[SNAPSHOT_VARIABLE]))
        rule, *wildcards = sys.argv[1:]
        step = {each.rule: each for each in steps}[rule](snapshot.study, *wildcards)
        snapshot = replace(snapshot, study=step.study)
        if step.needs_gpu:
            take_gpu_slot()
        if step.vllm_options() is not None:
            _enter_vllm_environment()
        os.environ[CACHE_VARIABLE] = str(KERNEL_CACHE.resolve())
        forced_at = snapshot.started if step.name in snapshot.forced else None
        store = Store(STORE, step.paths.work(step.name), forced_at, snapshot.forced_only)
        with _recorded(step, snapshot, store), watched(step.local_files, snapshot.local_files[step.name]) as watch:
            job = JobContext(
                rule, " ".join(sys.argv[1:]), snapshot, step.paths, store, version=step.version, watch=watch
            )
            if site := snapshot.site:
                processes = allocated_gpus(site) if step.needs_gpu else 1
                job = replace(job, processes=processes, checkpoint_seconds=60 * site.checkpoint_minutes)
            step.run(job)
            store.finish()


@contextmanager
def _recorded(step: Step, snapshot: Snapshot, store: Store) -> Iterator[None]:
    name, paths, started = step.name, step.paths, time.monotonic()
    on_slurm = snapshot.site is not None
    record = JobRecord("running", socket.gethostname(), os.getpid(), on_slurm, snapshot.fingerprints[name], step.pin())
    record.write(paths, name)
    try:
        yield
    except Exception as error:
        message = one_line(error if isinstance(error, UserError) else without_secrets(repr(error)))
        replace(record, state="failed", error=message).write(paths, name)
        raise
    gpu, gpu_bytes = (None, 0) if store.reused_stored_work else gpu_used()
    seconds, files = time.monotonic() - started, hashes_of(map(Path, snapshot.job_files[name]))
    replace(record, state="done", seconds=seconds, card=gpu, card_bytes=gpu_bytes, files=files).write(paths, name)


def _enter_vllm_environment() -> None:
    """The rule's command cannot do this: all of its jobs share it, and changing it would rerun them all."""
    if (python := os.environ.pop(VLLM_PYTHON_VARIABLE, sys.executable)) != sys.executable:
        os.execve(python, [python, "-P", *sys.argv], os.environ | {"PYTHONPATH": os.environ[LIBRARY_VARIABLE]})
