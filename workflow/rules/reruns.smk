# What runs again, beyond what Snakemake sees by itself.

from upsafe.study.lock import pin_of
from upsafe.study.record import Record

# The rules behind each named target.
STAGES = {
    "hash": ["hash_source", "hash_model", "split", "select_rows", "attack_rows"],
    "scan": ["scan_layers"],
    "train": [
        "draft_openings",
        "train_experts",
        "train_router",
        "train_gate",
        "calibrate",
        "fit_baseline",
        "train_further",
        "rebase",
    ],
    "kernel": ["build_kernel"],
    "generate": ["follow_router", "generate_responses", "generate_at_endpoint"],
    "judge": ["judge_responses", "judge_at_endpoint", "check_answers"],
    "validate": ["validate_judge", "validate_at_endpoint", "tabulate_judges"],
    "stats": ["statistics"],
    "cost": ["measure_cost", "tabulate_costs"],
    "all": ["profile_routing", "report", "export_bundles"],
}
pinned_study = lock.applied_to(study) if lock else study


def pass_force_on(target):
    """A named target computes nothing itself, so forcing it forces its rules.

    This is an input function, because what was forced is not known until the DAG is being built.
    """

    def no_inputs(wildcards):
        if workflow.get_rule(target) in workflow.dag.forcerules:
            workflow.dag.forcerules.update(map(workflow.get_rule, STAGES[target]))
        return []

    return no_inputs


def rerun_if_unrecorded(rule):
    """Snakemake never again looks at the fingerprint of an output whose record in `.snakemake` is gone.

    So such a job runs once more. It finds in the store whatever still holds. So does one whose pin in the lock file,
    which no fingerprint covers, is not the one that it used.
    """

    def no_inputs(wildcards):
        outputs, _ = rule.expand_output(dict(wildcards.items()))
        is_unrecorded = any(Path(file).exists() and workflow.persistence.metadata(file) is None for file in outputs)
        if is_unrecorded or (lock and rule.log and has_another_pin(job_of(rule, wildcards))):
            workflow.dag.forcefiles.update(outputs)
        return []

    return no_inputs


def has_another_pin(job):
    if job not in plan.fingerprints or (pin := pin_of(pinned_study, *job.split("/"))) is None:
        return False
    return (record := Record.read(paths, job)) is not None and record.pin not in (None, pin)


def forced_by_user(job):
    """Snakemake's own reason misses a job below another rerun, and takes in those that may use the store."""
    asked = workflow.dag_settings
    files = {Path(file).resolve() for file in (*asked.forcerun, *(asked.targets if asked.forcetargets else ()))}
    return job.rule in workflow.dag.forcerules or any(Path(file).resolve() in files for file in job.output)
