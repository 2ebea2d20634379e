rule fit_baseline:
    """Fit a baseline that learns from the training sources: LoRA, a guard's probe, or a refusal direction."""
    input:
        paths.identity(),
        paths.examples(),
        extra_records,
    output:
        paths.trained("fit_baseline").weights,
        paths.trained("fit_baseline").summary,
    log:
        log_file("fit_baseline", "model", "variant"),
    wildcard_constraints:
        variant=one_of(BASELINES),
    conda:
        ENVIRONMENT
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("fit_baseline", "model", "variant"),
    shell:
        command("train", "fit_baseline", "model", "variant")
