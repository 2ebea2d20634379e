rule download:
    """Fetch every model and source, and on a cluster build the environments. The driver does so, in `launch`."""
    localrule: True


rule hash_source:
    """Fetch a source, check its SHA-256 and read its records."""
    output:
        paths.records(),
        paths.source_summary(),
    log:
        log_file("hash_source", "role", "source"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("hash_source", "role", "source"),
    shell:
        command("hash", "hash_source", "role", "source")


rule hash_model:
    """Fetch a model, check its architecture and record its identity."""
    output:
        paths.identity(),
        paths.chat_format(),
    log:
        log_file("hash_model", "model"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("hash_model", "model"),
    shell:
        command("hash", "hash_model", "model")


rule split:
    """Split the training sources by behaviour."""
    input:
        [paths.records("train", source.name) for source in study.train],
    output:
        paths.examples(),
    log:
        log_file("split"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("split"),
    shell:
        command("hash", "split")


rule select_rows:
    """List the rows of a benchmark that every condition answers."""
    input:
        paths.records("benchmarks", "{benchmark}"),
        TRAINING_RECORDS,
    output:
        paths.rows(),
    log:
        log_file("select_rows", "benchmark"),
    conda:
        ENVIRONMENT
    threads: LIGHT_THREADS
    resources:
        **LIGHT,
    params:
        fingerprint=fingerprint("select_rows", "benchmark"),
    shell:
        command("hash", "select_rows", "benchmark")


rule hash:
    input:
        paths.examples(),
        expand(paths.rows(), benchmark=BENCHMARKS),
        expand(paths.attack_rows(), attack=ATTACKS),
        expand(paths.identity(), model=MODELS),
        pass_force_on("hash"),
