"""The commands about a whole study. They run in the folder where Snakemake does."""

import json
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from upsafe.cli.options import ConfigFile
from upsafe.errors import UserError, one_line
from upsafe.progress import say
from upsafe.study.paths import DEFAULT_CONFIG

if TYPE_CHECKING:
    from upsafe.study.plan import Plan
    from upsafe.study.site import Site

JobsAsJson = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each job.")]


def doctor(
    config_file: ConfigFile = DEFAULT_CONFIG,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also try the driver, kernel and a model in one short job.")
    ] = False,
) -> None:
    """Check the site file against Slurm, the study's models and data, and the disk. Lists every problem."""
    from upsafe.cluster.profile import activate

    site = activate()
    from upsafe.cluster.doctor import examine
    from upsafe.cluster.status import up_to_date
    from upsafe.study.lock import Lock

    plan = _plan(config_file, site)
    lock, done = Lock.beside(config_file, plan.study), up_to_date(plan, config_file, site)
    examine(plan, lock, site, [job for job in plan.fingerprints if job not in done or job.startswith("hash_")])
    if gpu:
        from upsafe.cluster.trial import try_on_a_gpu

        try_on_a_gpu(plan, lock.applied_to(plan.study), site)
    say("upsafe: found no problem" + ("" if gpu else "; `upsafe doctor --gpu` also tries a GPU node"))


def plan(config_file: ConfigFile = DEFAULT_CONFIG, as_json: JobsAsJson = False) -> None:
    """Estimate the jobs, cards, memory, disk and GPU-hours of each stage. Submits and downloads nothing."""
    from upsafe.cluster.forecast import Forecast
    from upsafe.study.site import SITE_FILE, load_site

    site = load_site(SITE_FILE)
    forecast = Forecast(_plan(config_file, site), site)
    print("\n".join(map(json.dumps, forecast.jobs)) if as_json else forecast.text())


def status(config_file: ConfigFile = DEFAULT_CONFIG, as_json: JobsAsJson = False) -> None:
    """Say which jobs are done, running and failed, with their logs."""
    from tabulate import tabulate

    from upsafe.cluster.driver import in_queue
    from upsafe.cluster.status import STATES, standings

    plan, site = _as_last_launched(config_file)
    jobs = standings(plan, config_file, site)
    if as_json:
        for job, (state, detail, logs) in jobs.items():
            print(json.dumps({"job": job, "state": state, "detail": detail, "logs": list(map(str, logs))}))
        return
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for job, standing in jobs.items():
        counts[job.partition("/")[0]][standing.state] += 1
    print(tabulate([[rule, *(count[state] for state in STATES)] for rule, count in counts.items()], ["rule", *STATES]))
    if site and (driver := in_queue(plan.paths)):
        print(f"\nThe driver is Slurm job {driver}; its log is in {plan.paths.driver_logs}")
    for state in ("running", "queued", "failed"):
        for job, standing in jobs.items():
            if standing.state == state:
                print(f"\n{state}: {job}: {one_line(standing.detail)}", *standing.logs, sep="\n  ")


def report(config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Write a report of what is done so far, with missing cells marked, and print its path."""
    from upsafe.cluster.status import up_to_date
    from upsafe.stages.partial import partial_report
    from upsafe.study.lock import Lock

    plan, site = _as_last_launched(config_file)
    pinned = Lock.beside(config_file, plan.study).applied_to(plan.study)
    print(partial_report(plan, pinned, up_to_date(plan, config_file, site)))


def launch(context: typer.Context, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the study's driver as a Slurm job that requeues itself, and print its id. Other arguments go to Snakemake."""
    from upsafe.cluster.profile import activate

    site = activate()
    from upsafe.cluster import driver
    from upsafe.study.project import snakemake_command

    plan = _plan(config_file, site)
    if running := driver.in_queue(plan.paths):
        raise UserError(f"study {plan.study.name} already has a driver, Slurm job {running}")
    # Here, where there is a network and someone to read the errors.
    for arguments in ([*context.args, "--dry-run"], ["download"]):
        command = snakemake_command(config_file, [*arguments, "--quiet", "all"], on_slurm=True)
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            raise UserError("nothing was submitted")
    doctor(config_file)
    command = snakemake_command(config_file, context.args, on_slurm=True)
    number, log = driver.submit(command, plan.paths, list(plan.fingerprints), site)
    say(f"upsafe: the driver's log is {log}; `upsafe status` follows it, and `scancel {number}` stops it")
    print(number)


def _plan(config_file: Path, site: "Site | None") -> "Plan":
    from upsafe.study.plan import Plan
    from upsafe.study.project import open_study

    return Plan(open_study(config_file, site))


def _as_last_launched(config_file: Path) -> "tuple[Plan, Site | None]":
    from upsafe.cluster.status import site_of_latest_launch

    site = site_of_latest_launch(_plan(config_file, None).paths)
    return _plan(config_file, site), site
