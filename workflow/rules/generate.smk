rule generate_responses:
    """Answer every benchmark and attack under one condition."""
    input:
        paths.identity(),
        condition_inputs,
    output:
        paths.generations(),
    log:
        log_file("generate_responses", "model", "condition"),
    wildcard_constraints:
        condition=conditions_pattern(at_endpoint=False),
    conda:
        environment("generate_responses", "model", "condition")
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("generate_responses", "model", "condition"),
    shell:
        command("generate", "generate_responses", "model", "condition")


# Like a judge at an endpoint, it runs where the driver does.
use rule generate_responses as generate_at_endpoint with:
    wildcard_constraints:
        condition=conditions_pattern(at_endpoint=True),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    generate_at_endpoint,


rule generate:
    input:
        expand(paths.generations(), model=MODELS, condition=CONDITIONS),
        pass_force_on("generate"),
