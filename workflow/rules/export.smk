rule export_bundles:
    """Copy each bundle into a folder to share, with a model card of its results."""
    input:
        rules.statistics.output,
        [bundle_inputs(model, dial) for model in MODELS for dial in DIALS],
    output:
        expand(paths.card(), model=MODELS, variant=DIALS),
    log:
        log_file("export_bundles"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("export_bundles"),
    shell:
        command("export", "export_bundles")
