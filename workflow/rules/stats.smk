rule statistics:
    """Compute rates, paired comparisons, the judges' agreement and the certified τ."""
    input:
        [paths.records(role, source) for role, source in SOURCES if role in ("train", "further")],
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
        paths.table("utility.csv"),
        paths.table("certified.csv"),
        paths.table("drift.csv"),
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
