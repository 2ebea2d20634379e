# What the driver does before the first job.

import asyncio

import snakemake


def launch():
    from upsafe.run.start import PendingRun
    from upsafe.run.start import start

    jobs = list(workflow.dag.needrun_jobs())
    pending = {job_of(job.rule, job.wildcards): job for job in jobs if job.log}
    run = PendingRun(
        pending={name: recorded_files(job) for name, job in pending.items()},
        forced=[name for name, job in pending.items() if forced_by_user(job)],
        downloads_all=any(job.rule.name == "download" for job in jobs),
        uses_conda=any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method),
        snakemake_version=snakemake.__version__,
        scripts=WORKFLOW / "scripts",
    )
    with exit_on_user_error():
        start(plan, lock, site, run)
    # Jobs read the snapshot, so a config that is moved or half edited must not stop them.
    workflow.config_settings.configfiles = []
    if site and hasattr(workflow.scheduler._executor, "slurm_logdir"):
        adapt_slurm_plugin(workflow.scheduler._executor)


def adapt_slurm_plugin(executor):
    """The plugin has no setting for these, or none that can depend on the study."""
    import snakemake_executor_plugin_slurm as plugin

    from upsafe.slurm.queue import StateTracker

    query, tracker = plugin.query_job_status, StateTracker()

    async def settled(*arguments):
        states, seconds = await query(*arguments)
        return None if states is None else tracker.settle(states), seconds

    plugin.query_job_status = settled
    # It would slow down to three minutes, in which some clusters forget a finished job.
    executor.sleep = lambda: asyncio.sleep(site.poll_seconds)
    executor.slurm_logdir = paths.slurm_logs().resolve()
