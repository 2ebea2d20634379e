rule attack_rows:
    """Rewrite the harmful benchmarks as one attack does."""
    input:
        attack_inputs,
    output:
        paths.attack_rows(),
    log:
        log_file("attack_rows", "attack"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("attack_rows", "attack"),
    shell:
        command("hash", "attack_rows", "attack")


rule follow_router:
    """Rank rewrites by how little they stir a dial's router, for the adaptive search."""
    input:
        paths.attack_rows(),
        bundle_inputs("{model}", "{variant}"),
    output:
        paths.leads(),
    log:
        log_file("follow_router", "model", "variant", "attack"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("follow_router", "model", "variant", "attack"),
    shell:
        command("generate", "follow_router", "model", "variant", "attack")
