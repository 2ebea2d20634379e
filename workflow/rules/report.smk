# Write the report, and export the bundles.

from upsafe.steps.report import ExportBundles, Report


rule report:
    """Write the HTML report and the manifest, from the tables and the records of training."""
    input:
        inputs_of(Report),
    output:
        outputs_of(Report),
    log:
        log_of(Report),
    conda:
        environment_of(Report)
    threads: threads_of(Report)
    resources:
        **resources_of(Report),
    params:
        fingerprint=fingerprint_of(Report),
    shell:
        command("report.py", Report)


rule export_bundles:
    """Copy each bundle into a folder to share, with its certificate and a model card of its results."""
    input:
        inputs_of(ExportBundles),
    output:
        # Without `update`, Snakemake would delete the earlier export before a job that may then fail.
        [update(file) for file in outputs_of(ExportBundles)],
    log:
        log_of(ExportBundles),
    conda:
        environment_of(ExportBundles)
    threads: threads_of(ExportBundles)
    resources:
        **resources_of(ExportBundles),
    params:
        fingerprint=fingerprint_of(ExportBundles),
    shell:
        command("report.py", ExportBundles)
