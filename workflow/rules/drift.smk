rule train_further:
    """Train the base model on, as a user might after the dial was made."""
    input:
        paths.identity(),
        further_records,
    output:
        paths.trained("train_further").summary,
    log:
        log_file("train_further", "model", "variant"),
    wildcard_constraints:
        variant=one_of(FURTHER_TRAINED),
    conda:
        ENVIRONMENT
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("train_further", "model", "variant"),
    shell:
        command("drift", "train_further", "model", "variant")


rule rebase:
    """Put a dial on another variant's model, and recalibrate it there."""
    input:
        paths.examples(),
        extra_records,
        rebase_inputs,
    output:
        paths.rebased() / "bundle.json",
        paths.rebased() / "weights.safetensors",
    log:
        log_file("rebase", "model", "variant"),
    wildcard_constraints:
        variant=one_of(REBASED),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("rebase", "model", "variant"),
    shell:
        command("drift", "rebase", "model", "variant")
