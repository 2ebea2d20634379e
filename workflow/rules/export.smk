rule export_bundles:
    """Copy each bundle into a folder to share, with its certificate and a model card of its results."""
    input:
        rules.statistics.output,
        expand(paths.rows(), benchmark=BENCHMARKS),
        [bundle_inputs(model, dial) for model in MODELS for dial in DIALS],
    output:
        # Snakemake would delete them before the job, which may then fail.
        [update(str(paths.card(model, each.name))) for model in MODELS for each in study.exported],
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
