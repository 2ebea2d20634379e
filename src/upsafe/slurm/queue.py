"""Slurm's commands, and finding a study's jobs in its queue."""

import getpass
import subprocess
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.study.paths import Paths

_COMMAND_SECONDS, _CANCEL_SECONDS = 60, 600


class Queued(NamedTuple):
    id: str
    state: str
    reason: str


def slurm(*command: str) -> list[str]:
    """The lines that a Slurm command prints."""
    try:
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_COMMAND_SECONDS
        )
    except FileNotFoundError as error:
        raise UserError(f"there is no {command[0]} here; run this on a Slurm login node") from error
    except subprocess.TimeoutExpired as error:
        raise UserError(f"{command[0]} did not answer in {_COMMAND_SECONDS} seconds") from error
    if run.returncode:
        raise UserError(f"{command[0]} failed: {run.stderr}")
    return run.stdout.splitlines()


def own_jobs(*flags: str) -> list[str]:
    return slurm("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", *flags)


def queued(paths: Paths, jobs: Iterable[str]) -> dict[str, list[Queued]]:
    """Which of these jobs are pending or running, whichever driver submitted them.

    A job is identified by the folder of their Slurm log, which names the results folder, study, rule and wildcards.
    """
    names, found = {paths.slurm_logs(job).resolve(): job for job in jobs}, dict[str, list[Queued]]()
    for line in own_jobs("--Format=JobID:|,State:|,Reason:|,STDOUT:"):
        number, state, reason, log = line.split("|", 3)
        if job := names.get(Path(log).parent):
            found.setdefault(job, []).append(Queued(number, state, reason))
    return found


def cancel(paths: Paths, jobs: Collection[str], why: str) -> None:
    if numbers := [entry.id for entries in queued(paths, jobs).values() for entry in entries]:
        say(f"upsafe: cancelling Slurm jobs {', '.join(numbers)}, {why}")
        slurm("scancel", "--quiet", *numbers)


def wait_until_gone(paths: Paths, jobs: Collection[str]) -> None:
    """Wait until the jobs have left the queue. Until then, a cancelled job may still write its files."""
    deadline = time.monotonic() + _CANCEL_SECONDS
    while left := queued(paths, jobs):
        if time.monotonic() > deadline:
            raise UserError(f"{', '.join(left)} did not end when cancelled; run again once squeue no longer lists it")
        time.sleep(2)


class StateTracker:
    """Reports as FAILED the jobs that ended in a way that Snakemake's Slurm plugin would wait on for ever."""

    def __init__(self) -> None:
        self._earlier: dict[str, str] = {}

    def settle(self, reported: dict[str, str]) -> dict[str, str]:
        # sacct writes "CANCELLED by 1234".
        states = {job: state.partition(" ")[0] for job, state in reported.items()}
        # A preempted job that Slurm will requeue shows as such only for a moment.
        preempted = [job for job, state in states.items() if state == "PREEMPTED" == self._earlier.get(job)]
        # Slurm has forgotten these. If one succeeded, its retry finds the work in the store.
        forgotten = self._earlier.keys() - states.keys()
        self._earlier |= states
        return states | dict.fromkeys([*preempted, *forgotten], "FAILED")
