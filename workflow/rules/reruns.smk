# What runs again, beyond what Snakemake sees by itself.

from functools import cache

from upsafe.hashing import remembered_sha256
from upsafe.study.lock import pin_of
from upsafe.study.snapshot import JobRecord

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
    """Snakemake goes by its records in `.snakemake`, which may be gone, or be of other results than those now here.

    So a job also runs unless its own record, which lies beside its results, vouches for them. It then finds in the
    store whatever still holds.
    """

    def no_inputs(wildcards):
        outputs, _ = rule.expand_output(dict(wildcards.items()))
        if existing := [file for file in outputs if Path(file).exists()]:
            is_unrecorded = any(workflow.persistence.metadata(file) is None for file in existing)
            if is_unrecorded or (lock and not is_vouched_for(job_of(rule, wildcards))):
                workflow.dag.forcefiles.update(outputs)
        return []

    return no_inputs


def is_vouched_for(job):
    if job not in plan.fingerprints:
        return True
    if (record := JobRecord.read(paths, job)) is None or (record.state, record.fingerprint) != (
        "done",
        plan.fingerprints[job],
    ):
        return False
    # No fingerprint covers the lock file.
    if (pin := pin_of(pinned_study, *job.split("/"))) is not None and record.pin not in (None, pin):
        return False
    return all(present_sha256(file) in (None, sha256) for file, sha256 in record.files.items())


@cache
def present_sha256(file):
    return remembered_sha256(Path(file)) if Path(file).is_file() else None


def recorded_files(job):
    """Weights are checked whenever they are read, and a model card is the user's to edit."""
    files = [str(file) for file in (*job.input, *job.output) if not file.endswith((".safetensors", "README.md"))]
    return files + [str(Path(file).with_name("bundle.json")) for file in job.output if file.endswith("README.md")]


def forced_by_user(job):
    """Snakemake's own reason misses a job below another rerun, and takes in those that may use the store."""
    asked = workflow.dag_settings
    files = {Path(file).resolve() for file in (*asked.forcerun, *(asked.targets if asked.forcetargets else ()))}
    return job.rule in workflow.dag.forcerules or any(Path(file).resolve() in files for file in job.output)
