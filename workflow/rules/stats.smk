rule statistics:
    """Compute rates, paired comparisons, and the judges' agreement."""
    input:
        [paths.records("train", source.name) for source in study.sources("train")],
        rules.generate.input,
        rules.judge.input,
    output:
        paths.table("responses.parquet"),
        paths.table("rates.csv"),
        paths.table("comparisons.csv"),
        paths.table("agreement.csv"),
        paths.table("matched.csv"),
        paths.table("declared.csv"),
        paths.table("attacks.csv"),
        paths.table("seeds.csv"),
    log:
        log_file("statistics"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("statistics"),
    shell:
        command("stats", "statistics")


rule stats:
    input:
        rules.statistics.output,
        pass_force_on("stats"),
