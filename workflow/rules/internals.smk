# All use of the internals of Snakemake and its Slurm plugin. Check this file before raising their pinned versions.
#
# Read common.smk first. It needs the constants below, so this file is included before it. The functions run later, and
# use the `plan`, `lock` and `site` that it loads.

import asyncio
from functools import cache
from pathlib import Path

import snakemake

from upsafe.errors import exit_on_user_error
from upsafe.hashing import remembered_sha256
from upsafe.steps.plan import STEPS, step_named
from upsafe.study.snapshot import JobRecord

# How Snakemake was started.
PROJECT = Path(str(workflow.current_basedir)).resolve().parents[1]
IS_SLURM_JOB = workflow.remote_exec
IS_MAIN_PROCESS = workflow.is_main_process
CONFIG_FILES = [Path(file) for file in workflow.overwrite_configfiles]
CONFIG_OVERRIDES = workflow.config_settings.config
CORES = workflow.resource_settings.cores

# Under `pool_size`, that rule does some of this one's work.
if workflow.dag_settings and "generate_responses" in map(str, workflow.dag_settings.forcerun):
    workflow.dag_settings.forcerun = {*workflow.dag_settings.forcerun, "generate_together"}


def limit_resource_by_default(name, limit):
    """`--resources` takes precedence."""
    if name not in workflow.resource_settings.resources:
        workflow.register_resource(name, limit)


def is_step_rule(rule):
    """The other rules are named targets, which have no log."""
    return bool(rule.log)


def job_name_of(rule, wildcards):
    """Read from the log's path, which for a rule made by `use rule` has the original rule's name."""
    log = Path(rule.log[0].apply_wildcards(dict(wildcards.items())))
    return log.relative_to(plan.paths.root / "logs").as_posix().removesuffix(".log")


def add_rerun_checks():
    """Make jobs rerun for reasons that Snakemake does not know.

    The checks are input functions that return no files, since those are the only hook while the DAG is being built.
    """
    for each in workflow.rules:
        each.set_input(rerun_if_unrecorded(each) if is_step_rule(each) else force_steps_with(each))


def force_steps_with(target):
    """Make `-R train` force every rule whose step has `forced_by = "train"`, and likewise for other targets."""

    def no_inputs(wildcards):
        if target in workflow.dag.forcerules:
            workflow.dag.forcerules.update(each for each in workflow.rules if forcing_target_of(each) == target.name)
        return []

    return no_inputs


def forcing_target_of(rule):
    if not is_step_rule(rule):
        return None
    step, *_ = Path(rule.log[0]).relative_to(plan.paths.root / "logs").parts
    return STEPS[step.removesuffix(".log")].forced_by


def rerun_if_unrecorded(rule):
    """Snakemake trusts its records in `.snakemake`, which may be missing, or describe results that were since replaced.

    So a job also reruns unless its own record, which lies beside its results, matches them. It then finds in the store
    whatever is still valid.
    """

    def no_inputs(wildcards):
        outputs, _ = rule.expand_output(dict(wildcards.items()))
        if existing := [file for file in outputs if Path(file).exists()]:
            is_unrecorded = any(workflow.persistence.metadata(file) is None for file in existing)
            if is_unrecorded or (lock and not matches_its_record(job_name_of(rule, wildcards))):
                workflow.dag.forcefiles.update(outputs)
        return []

    return no_inputs


def matches_its_record(job):
    if job not in plan.fingerprints:
        return True
    record = JobRecord.read(plan.paths, job)
    if record is None or record.state != "done" or record.fingerprint != plan.fingerprints[job]:
        return False
    # No fingerprint covers the lock file.
    if (pin := step_named(pinned_study(), job).pin()) is not None and record.pin not in (None, pin):
        return False
    return all(sha256_if_present(file) in (None, sha256) for file, sha256 in record.files.items())


@cache
def pinned_study():
    return lock.applied_to(plan.study)


@cache
def sha256_if_present(file):
    return remembered_sha256(Path(file)) if Path(file).is_file() else None


def before_first_job():
    """Tell `upsafe.run.start` what Snakemake is about to run."""
    from upsafe.run.start import PendingRun, start

    jobs = list(workflow.dag.needrun_jobs())
    pending = {job_name_of(job.rule, job.wildcards): job for job in jobs if is_step_rule(job.rule)}
    run = PendingRun(
        pending={name: files_to_record(job) for name, job in pending.items()},
        forced=[name for name, job in pending.items() if is_forced_by_user(job)],
        downloads_all=any(job.rule.name == "download" for job in jobs),
        uses_conda=any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method),
        snakemake_version=snakemake.__version__,
        scripts=PROJECT / "workflow" / "scripts",
    )
    with exit_on_user_error():
        start(plan, lock, site, run)
    # Jobs read the snapshot, so a config that is moved or half edited must not stop them.
    workflow.config_settings.configfiles = []
    drop_default_rate_limit(workflow.scheduler)
    if site and hasattr(workflow.scheduler._executor, "slurm_logdir"):
        adapt_slurm_plugin(workflow.scheduler._executor)


def drop_default_rate_limit(scheduler):
    """Under a limit, each finished job adds a timer that makes the driver choose jobs again every second.

    A long study's driver would then fill a core of the login node. `jobs` or `cores` bounds the rate anyway.
    """
    if (limiter := scheduler.job_rate_limiter) and (limiter.max_jobs, limiter.timespan) == (100, 1):
        scheduler.job_rate_limiter = None


def files_to_record(job):
    """Weights are left out, since they are checked whenever they are read. So is a model card, which users edit."""
    files = [str(file) for file in (*job.input, *job.output) if not file.endswith((".safetensors", "README.md"))]
    return files + [str(Path(file).with_name("bundle.json")) for file in job.output if file.endswith("README.md")]


def is_forced_by_user(job):
    """`dag.reason(job)` misses jobs downstream of another rerun, and counts those that `rerun_if_unrecorded` forces."""
    asked = workflow.dag_settings
    files = {Path(file).resolve() for file in (*asked.forcerun, *(asked.targets if asked.forcetargets else ()))}
    return job.rule in workflow.dag.forcerules or any(Path(file).resolve() in files for file in job.output)


def adapt_slurm_plugin(executor):
    """The plugin has no settings for these changes, or none that can depend on the study."""
    import snakemake_executor_plugin_slurm as plugin

    from upsafe.slurm.queue import StateTracker

    query, tracker = plugin.query_job_status, StateTracker()

    async def settled(*arguments):
        states, seconds = await query(*arguments)
        return None if states is None else tracker.settle(states), seconds

    plugin.query_job_status = settled
    # The plugin would slow its polling to three minutes, in which some clusters forget a finished job.
    executor.sleep = lambda: asyncio.sleep(site.poll_seconds)
    executor.slurm_logdir = plan.paths.slurm_logs().resolve()
