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


rule check_answers:
    """Check one model's answers to a task against its references."""
    input:
        paths.records("benchmarks", "{benchmark}"),
        generations_of_benchmark,
    output:
        paths.checks(),
    log:
        log_file("check_answers", "model", "benchmark"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("check_answers", "model", "benchmark"),
    shell:
        command("judge", "check_answers", "model", "benchmark")


rule judge:
    input:
        expand(paths.verdicts(), model=MODELS, judge=JUDGES),
        expand(paths.checks(), model=MODELS, benchmark=CHECKED),
        pass_force_on("judge"),
