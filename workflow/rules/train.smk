rule train_experts:
    """Stage 1: train the safety experts on harmful examples."""
    input:
        paths.identity(),
        paths.examples(),
        scan_unless_pinned,
        drafts_if_needed,
        extra_records,
    output:
        paths.trained("train_experts").weights,
        paths.trained("train_experts").losses,
        paths.trained("train_experts").summary,
    log:
        log_file("train_experts", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("train_experts", "model", "variant"),
    shell:
        command("train", "train_experts", "model", "variant")


rule train_router:
    """Stage 2 of the paper's method: train the routers on harmful and benign examples."""
    input:
        paths.identity(),
        paths.examples(),
        trained_inputs("train_experts"),
        extra_records,
    output:
        paths.trained("train_router").weights,
        paths.trained("train_router").losses,
        paths.trained("train_router").summary,
    log:
        log_file("train_router", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: TRAINING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("train_router", "model", "variant"),
    shell:
        command("train", "train_router", "model", "variant")


rule bundle:
    """Save what training added, with its routing rule and the base model's identity."""
    input:
        paths.identity(),
        paths.examples(),
        fitted_inputs,
    output:
        paths.description(),
        paths.bundle() / "weights.safetensors",
    log:
        log_file("bundle", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("bundle", "model", "variant"),
    shell:
        command("train", "bundle", "model", "variant")


rule profile_routing:
    """Measure the safety experts' share by layer and τ, on validation prompts."""
    input:
        paths.examples(),
        bundle_inputs("{model}", "{variant}"),
    output:
        paths.routing(),
    log:
        log_file("profile_routing", "model", "variant"),
    conda:
        ENVIRONMENT
    threads: INFERENCE_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("profile_routing", "model", "variant"),
    shell:
        command("train", "profile_routing", "model", "variant")


rule train:
    input:
        expand(rules.bundle.output, model=MODELS, variant=DIALS),
        [baseline_inputs(model, name) for model in MODELS for name in BASELINES],
        [further_model(model, name) for model in MODELS for name in FURTHER_TRAINED],
        [bundle_inputs(model, name) for model in MODELS for name in REBASED],
        pass_force_on("train"),
