rule validate_judge:
    """Have one judge read responses that people have labelled."""
    input:
        labelled_records,
    output:
        paths.validation(),
    log:
        log_file("validate_judge", "judge"),
    wildcard_constraints:
        judge=judges_pattern(at_endpoint=False),
    conda:
        environment("validate_judge", "judge")
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("validate_judge", "judge"),
    shell:
        command("judge", "validate_judge", "judge")


use rule validate_judge as validate_at_endpoint with:
    wildcard_constraints:
        judge=judges_pattern(at_endpoint=True),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    validate_at_endpoint,


rule tabulate_judges:
    """Compare each judge's verdicts with people's labels."""
    input:
        [paths.records("labels", source.name) for source in study.judge_labels],
        expand(paths.validation(), judge=VALIDATED),
    output:
        paths.table("judges.csv"),
    log:
        log_file("tabulate_judges"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("tabulate_judges"),
    shell:
        command("stats", "tabulate_judges")


rule validate:
    input:
        [paths.table("judges.csv")] if VALIDATED else [],
        pass_force_on("validate"),
