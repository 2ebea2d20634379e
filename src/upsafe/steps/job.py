"""What a job is given, and how a rule's script runs one."""

import atexit
import gc
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from upsafe.errors import UserError, exit_on_user_error, one_line, without_secrets
from upsafe.files import read_json
from upsafe.kernels.shape import CACHE_VARIABLE
from upsafe.model.base import BaseIdentity
from upsafe.model.chat_format import ChatFormat
from upsafe.run.gpus import allocated_cards, card_used, move_to_a_free_seat
from upsafe.store import Store
from upsafe.study.keys import trainer
from upsafe.study.local_files import FileWatch, files_of_job, hashes_of, watched
from upsafe.study.lock import pin_of
from upsafe.study.needs import needs_gpu, vllm_options
from upsafe.study.paths import KERNEL_CACHE, RESULTS, STORE, Paths, Trained, job_name
from upsafe.study.plan import VERSIONS
from upsafe.study.schema import Study
from upsafe.study.snapshot import LAUNCH_VARIABLE, LIBRARY_VARIABLE, VLLM_PYTHON_VARIABLE, JobRecord, Snapshot

if TYPE_CHECKING:
    from upsafe.model.runtime import Runtime


@dataclass(frozen=True)
class Job:
    rule: str
    label: str
    launch: Snapshot
    paths: Paths
    store: Store
    # For training: a process for each card, and the time between checkpoints.
    processes: int = 1
    checkpoint_seconds: float = 300
    watch: FileWatch = field(default_factory=lambda: FileWatch({}))

    @property
    def study(self) -> Study:
        return self.launch.study

    def entry(self, *depends_on: object) -> Path:
        """This rule's folder in the store for the work that these values decide."""
        return self.store.entry(self.rule, VERSIONS[self.rule], *depends_on)

    def base(self, model: str) -> BaseIdentity:
        return BaseIdentity.of(read_json(self.paths.identity(model)))

    def chat_format(self, model: str) -> ChatFormat:
        return ChatFormat.of(read_json(self.paths.chat_format(model)))

    def trained(self, rule: str, model: str, variant: str) -> Trained:
        return self.paths.trained(rule, model, trainer(self.study, rule, variant))

    def runtime(self) -> "Runtime":
        from upsafe.model.runtime import Runtime

        return Runtime.choose(self.study.compute.device, self.study.compute.dtype)


def run(*rules: Callable[..., None]) -> None:
    """Run the job that the command line names: `SCRIPT RULE WILDCARD...`. Each function is named after its rule."""
    # Python would spend its last two seconds looking for garbage among the libraries' objects.
    atexit.register(gc.freeze)
    with exit_on_user_error():
        if LAUNCH_VARIABLE not in os.environ:
            raise UserError("a job is started by snakemake's onstart hook, so run it through snakemake, with hooks on")
        launch = Snapshot.read(Path(os.environ[LAUNCH_VARIABLE]))
        rule, *wildcards = sys.argv[1:]
        if needs_gpu(launch.study, rule, *wildcards):
            move_to_a_free_seat()
        if vllm_options(launch.study, rule, *wildcards) is not None:
            _enter_vllm_environment()
        os.environ[CACHE_VARIABLE] = str(KERNEL_CACHE.resolve())
        name = job_name(rule, *wildcards)
        paths = Paths(RESULTS / launch.study.name)
        store = Store(STORE, paths.work(name), launch.started if name in launch.forced else None)
        body = next(function for function in rules if function.__name__ == rule)
        job = Job(rule, " ".join(sys.argv[1:]), launch, paths, store)
        listing = partial(files_of_job, launch.study, rule, *wildcards)
        with _recorded(job, wildcards), watched(listing, launch.local_files[name]) as watch:
            body(replace(_on_its_allocation(job, wildcards), watch=watch), *wildcards)
            store.finish()


def _on_its_allocation(job: Job, wildcards: list[str]) -> Job:
    if (site := job.launch.site) is None:
        return job
    cards = allocated_cards(site) if needs_gpu(job.study, job.rule, *wildcards) else 1
    return replace(job, processes=cards, checkpoint_seconds=60 * site.checkpoint_minutes)


@contextmanager
def _recorded(job: Job, wildcards: list[str]) -> Iterator[None]:
    name, started = job_name(job.rule, *wildcards), time.monotonic()
    pin, on_slurm = pin_of(job.study, job.rule, *wildcards), job.launch.site is not None
    record = JobRecord("running", socket.gethostname(), os.getpid(), on_slurm, job.launch.fingerprints[name], pin)
    record.write(job.paths, name)
    try:
        yield
    except Exception as error:
        replace(
            record,
            state="failed",
            error=one_line(error if isinstance(error, UserError) else without_secrets(repr(error))),
        ).write(job.paths, name)
        raise
    card, card_bytes = (None, 0) if job.store.has_helped else card_used()
    seconds, files = time.monotonic() - started, hashes_of(map(Path, job.launch.job_files[name]))
    replace(record, state="done", seconds=seconds, card=card, card_bytes=card_bytes, files=files).write(job.paths, name)


def _enter_vllm_environment() -> None:
    """Not in the rule's command, which is one for all judges, and cannot change without rerunning them all."""
    if (python := os.environ.pop(VLLM_PYTHON_VARIABLE, sys.executable)) != sys.executable:
        os.execve(python, [python, "-P", *sys.argv], os.environ | {"PYTHONPATH": os.environ[LIBRARY_VARIABLE]})
