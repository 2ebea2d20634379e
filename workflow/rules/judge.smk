rule judge_responses:
    """Have one judge read one model's responses, blind to their conditions."""
    input:
        expand(paths.generations(), condition=CONDITIONS, allow_missing=True),
    output:
        paths.verdicts(),
    log:
        log_file("judge_responses", "model", "judge"),
    conda:
        environment("judge_responses", "judge")
    threads: TRAINING_THREADS
    resources:
        gpu_jobs=int(ON_GPU),
    params:
        fingerprint=fingerprint("judge_responses", "model", "judge"),
    shell:
        command("judge", "judge_responses", "model", "judge")


rule judge:
    input:
        expand(paths.verdicts(), model=MODELS, judge=JUDGES),
        pass_force_on("judge"),
