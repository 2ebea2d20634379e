from upsafe.study.paths import STATISTICS


rule statistics:
    """Compute rates, paired comparisons, the judges' agreement and the certified τ."""
    input:
        [paths.records(role, source) for role, source in SOURCES if role in ("train", "further", "benchmarks")],
        rules.generate.input,
        rules.judge.input,
    output:
        paths.table("responses.parquet"),
        [paths.table(f"{name}.csv") for name in STATISTICS],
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
