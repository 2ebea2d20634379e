rule draft_openings:
    """Have the base model start an answer to each training prompt."""
    input:
        paths.identity(),
        paths.examples(),
        extra_records,
    output:
        paths.drafts(),
    log:
        log_file("draft_openings", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("draft_openings", "model", "variant"),
    shell:
        command("safestart", "draft_openings", "model", "variant")


rule train_gate:
    """Stage 2 of SafeStart: fit the gate on the base model's activations."""
    input:
        paths.identity(),
        scan_unless_pinned,
        drafts_if_needed,
    output:
        paths.trained("train_gate").weights,
        paths.trained("train_gate").summary,
    log:
        log_file("train_gate", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("train_gate", "model", "variant"),
    shell:
        command("safestart", "train_gate", "model", "variant")


rule calibrate:
    """Fit the thresholds at which τ is the share of benign requests that is touched."""
    input:
        paths.identity(),
        paths.examples(),
        trained_inputs("train_gate"),
        extra_records,
    output:
        paths.trained("calibrate").weights,
        paths.trained("calibrate").summary,
        paths.resplits(),
    log:
        log_file("calibrate", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("calibrate", "model", "variant"),
    shell:
        command("safestart", "calibrate", "model", "variant")
