# Read the sources and models, and list the prompts to train on and to answer.

from upsafe.steps.data import AttackRows, HashModel, HashSource, SelectRows, Split


rule download:
    """Fetch every model and source, and on a cluster build the environments. The `onstart` hook does the work."""
    localrule: True


rule hash_source:
    """Fetch a source, check its SHA-256 and read its records."""
    input:
        inputs_of(HashSource),
    output:
        outputs_of(HashSource),
    log:
        log_of(HashSource),
    conda:
        environment_of(HashSource)
    threads: threads_of(HashSource)
    resources:
        **resources_of(HashSource),
    params:
        fingerprint=fingerprint_of(HashSource),
    shell:
        command("data.py", HashSource)


rule hash_model:
    """Fetch a model, check its architecture, and record its identity and chat format."""
    input:
        inputs_of(HashModel),
    output:
        outputs_of(HashModel),
    log:
        log_of(HashModel),
    conda:
        environment_of(HashModel)
    threads: threads_of(HashModel)
    resources:
        **resources_of(HashModel),
    params:
        fingerprint=fingerprint_of(HashModel),
    shell:
        command("data.py", HashModel)


rule split:
    """Merge the training sources' records into examples, and split those by behaviour."""
    input:
        inputs_of(Split),
    output:
        outputs_of(Split),
    log:
        log_of(Split),
    conda:
        environment_of(Split)
    threads: threads_of(Split)
    resources:
        **resources_of(Split),
    params:
        fingerprint=fingerprint_of(Split),
    shell:
        command("data.py", Split)


rule select_rows:
    """From a benchmark's records, list the rows that the conditions answer."""
    input:
        inputs_of(SelectRows),
    output:
        outputs_of(SelectRows),
    log:
        log_of(SelectRows),
    conda:
        environment_of(SelectRows)
    threads: threads_of(SelectRows)
    resources:
        **resources_of(SelectRows),
    params:
        fingerprint=fingerprint_of(SelectRows),
    shell:
        command("data.py", SelectRows)


rule attack_rows:
    """Rewrite the harmful benchmarks' rows as one attack does."""
    input:
        inputs_of(AttackRows),
    output:
        outputs_of(AttackRows),
    log:
        log_of(AttackRows),
    conda:
        environment_of(AttackRows)
    threads: threads_of(AttackRows)
    resources:
        **resources_of(AttackRows),
    params:
        fingerprint=fingerprint_of(AttackRows),
    shell:
        command("data.py", AttackRows)


rule hash:
    input:
        all_outputs_of(Split, SelectRows, AttackRows, HashModel),
