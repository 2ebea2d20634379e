rule scan_layers:
    """Give every layer its SS-Score."""
    input:
        paths.identity(),
        paths.examples(),
    output:
        paths.scan(),
    log:
        log_file("scan_layers", "model"),
    conda:
        ENVIRONMENT
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("scan_layers", "model"),
    shell:
        command("scan", "scan_layers", "model")


rule scan:
    input:
        expand(paths.scan(), model=MODELS),
        pass_force_on("scan"),
