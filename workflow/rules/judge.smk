rule judge_responses:
    """Have one judge read one model's responses, blind to their conditions."""
    input:
        expand(paths.generations(), condition=CONDITIONS, allow_missing=True),
    output:
        paths.verdicts(),
    log:
        log_file("judge_responses", "model", "judge"),
    wildcard_constraints:
        judge=judges_pattern(at_endpoint=False),
    conda:
        environment("judge_responses", "judge")
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("judge_responses", "model", "judge"),
    shell:
        command("judge", "judge_responses", "model", "judge")


# It only waits for replies, and a compute node may have no network. So it runs where the driver does.
use rule judge_responses as judge_at_endpoint with:
    wildcard_constraints:
        judge=judges_pattern(at_endpoint=True),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    judge_at_endpoint,


rule judge:
    input:
        expand(paths.verdicts(), model=MODELS, judge=JUDGES),
        pass_force_on("judge"),
