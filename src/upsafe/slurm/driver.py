"""Snakemake's driver as a Slurm job that requeues itself, for sites that end long processes on login nodes."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import submitit

from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.slurm import queue
from upsafe.study.paths import Paths
from upsafe.study.site import Site
from upsafe.study.snapshot import FIRST_START_VARIABLE

_WARNING_SECONDS, _STOP_SECONDS, _MAX_REQUEUES, _MEMORY = 300, 90, 1000, "8G"


@dataclass
class Driver:
    command: list[str]
    paths: Paths
    jobs: list[str]
    # A file that is made when the driver first starts.
    started: Path
    # A file that exists while Snakemake runs. If it is there at a start, Snakemake was killed and left its lock.
    holds_lock: Path
    _snakemake: "subprocess.Popen[bytes] | None" = None

    def __call__(self) -> None:
        if not self.started.exists():
            self.started.touch()
        # The login node has fetched everything, and a node without a network would wait on each request.
        os.environ.update({FIRST_START_VARIABLE: str(self.started.stat().st_mtime), "HF_HUB_OFFLINE": "1"})
        if self.holds_lock.exists():
            subprocess.run([*self.command, "--unlock"], check=True)
        self.holds_lock.touch()
        signal.signal(signal.SIGTERM, self._stop_and_wait)
        self._snakemake = subprocess.Popen(self.command, preexec_fn=_signals_for_snakemake)
        # Not `wait`, whose lock would keep the signal handlers from waiting too.
        while (status := self._snakemake.poll()) is None:
            time.sleep(1)
        self.holds_lock.unlink()
        if status:
            raise RuntimeError(f"snakemake ended with status {status}; `upsafe status` names the logs")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Submitit calls this shortly before the time limit, and then requeues the job."""
        self._stop()
        return submitit.helpers.DelayedSubmission(replace(self, _snakemake=None))

    def _stop_and_wait(self, *_: object) -> None:
        """Handle scancel, a requeue or preemption. Wait to be killed: a job that exits is not requeued."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._stop()
        while True:
            signal.pause()

    def _stop(self) -> None:
        if self._snakemake is None or self._snakemake.poll() is not None:
            return
        self._snakemake.send_signal(signal.SIGINT)
        # Cancel the jobs now: Slurm may kill the driver within seconds, and Snakemake misses jobs that it is polling.
        # If Slurm does not answer, the next start cancels them.
        with suppress(UserError):
            queue.cancel(self.paths, self.jobs, "since their driver is ending")
        try:
            self._snakemake.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._snakemake.kill()


def _signals_for_snakemake() -> None:
    """Slurm sends its warning to every process of the job, and a batch job starts with SIGINT ignored."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def job_name(paths: Paths) -> str:
    return f"upsafe-{paths.root.name}-{digest(str(paths.root.resolve()))[:6]}"


def in_queue(paths: Paths) -> str | None:
    """The id and state of this study's driver job."""
    lines = queue.own_jobs(f"--name={job_name(paths)}", "-o%i (%T)")
    return lines[0] if lines else None


def submit(command: list[str], paths: Paths, jobs: list[str], site: Site) -> tuple[str, Path]:
    """Submit the driver, and return its job id and log file."""
    folder = paths.driver_logs.resolve()
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MAX_REQUEUES)
    executor.update_parameters(
        job_name=job_name(paths),
        account=site.account,
        partition=site.cpu_partition,
        qos=site.qos,
        time=round(60 * (site.driver_hours or site.max_hours)),
        cpus_per_task=1,
        mem=_MEMORY,
        signal_delay_s=_WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={"requeue": True},
    )
    marker = folder / f".{uuid.uuid4().hex}"
    try:
        job = executor.submit(Driver(command, paths, jobs, marker.with_suffix(".started"), marker.with_suffix(".lock")))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the driver's job: {error}") from error
    return str(job.job_id), job.paths.stdout
