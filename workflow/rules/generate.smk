rule generate_responses:
    """Answer every benchmark under one condition."""
    input:
        paths.identity(),
        expand(paths.rows(), benchmark=BENCHMARKS),
        bundle_and_kernel,
    output:
        paths.generations(),
    log:
        log_file("generate_responses", "model", "condition"),
    conda:
        environment("generate_responses")
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("generate_responses", "model", "condition"),
    shell:
        command("generate", "generate_responses", "model", "condition")


rule generate:
    input:
        expand(paths.generations(), model=MODELS, condition=CONDITIONS),
        pass_force_on("generate"),
