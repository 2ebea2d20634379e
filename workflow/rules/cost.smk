rule measure_cost:
    """Time every condition of a model beside its base, on one card or machine."""
    input:
        paths.identity(),
        paths.examples(),
        [bundle_inputs("{model}", dial) for dial in DIALS],
        [baseline_inputs("{model}", name) for name in BASELINES],
        paths.kernel(),
    output:
        paths.costs(),
    log:
        log_file("measure_cost", "model"),
    conda:
        environment("measure_cost")
    threads: TIMING_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("measure_cost", "model"),
    shell:
        command("cost", "measure_cost", "model")


rule tabulate_costs:
    """Put the models' costs into one table."""
    input:
        expand(paths.costs(), model=MODELS),
    output:
        paths.table("costs.csv"),
    log:
        log_file("tabulate_costs"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("tabulate_costs"),
    shell:
        command("stats", "tabulate_costs")


rule cost:
    input:
        rules.tabulate_costs.output,
        pass_force_on("cost"),
