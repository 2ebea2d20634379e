rule report:
    """Write the HTML report and the manifest."""
    input:
        paths.examples(),
        paths.kernel(),
        [paths.source_summary(role, source) for role, source in SOURCES],
        expand([paths.identity(), paths.scan()], model=MODELS),
        expand(paths.description(), model=MODELS, variant=DIALS),
        [training_records(model, dial) for model in MODELS for dial in DIALS],
        [baseline_inputs(model, name) for model in MODELS for name in BASELINES],
        [further_model(model, name) for model in MODELS for name in FURTHER_TRAINED],
        [paths.table("judges.csv")] if VALIDATED else [],
        rules.statistics.output,
        rules.tabulate_costs.input,
        rules.tabulate_costs.output,
    output:
        paths.report,
        paths.manifest,
    log:
        log_file("report"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("report"),
    shell:
        command("report", "report")
