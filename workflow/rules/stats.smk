# Write the study's tables.

from upsafe.steps.stats import MeasureCost, Statistics, TabulateCosts


rule statistics:
    """From all responses and verdicts, compute rates, paired comparisons, the judges' agreement and the certified τ."""
    input:
        inputs_of(Statistics),
    output:
        outputs_of(Statistics),
    log:
        log_of(Statistics),
    conda:
        environment_of(Statistics)
    threads: threads_of(Statistics)
    resources:
        **resources_of(Statistics),
    params:
        fingerprint=fingerprint_of(Statistics),
    shell:
        command("stats.py", Statistics)


rule measure_cost:
    """Time every condition of a model against the base model, on one GPU or machine."""
    input:
        inputs_of(MeasureCost),
    output:
        outputs_of(MeasureCost),
    log:
        log_of(MeasureCost),
    conda:
        environment_of(MeasureCost)
    threads: threads_of(MeasureCost)
    resources:
        **resources_of(MeasureCost),
    params:
        fingerprint=fingerprint_of(MeasureCost),
    shell:
        command("stats.py", MeasureCost)


rule tabulate_costs:
    """Put the models' costs into costs.csv."""
    input:
        inputs_of(TabulateCosts),
    output:
        outputs_of(TabulateCosts),
    log:
        log_of(TabulateCosts),
    conda:
        environment_of(TabulateCosts)
    threads: threads_of(TabulateCosts)
    resources:
        **resources_of(TabulateCosts),
    params:
        fingerprint=fingerprint_of(TabulateCosts),
    shell:
        command("stats.py", TabulateCosts)


rule stats:
    input:
        all_outputs_of(Statistics),


rule cost:
    input:
        all_outputs_of(TabulateCosts),
