rule build_kernel:
    """Tune the Triton kernels, compile them into their cache, and check them against the PyTorch reference."""
    input:
        expand(paths.identity(), model=MODELS),
    output:
        paths.kernel(),
    log:
        log_file("build_kernel"),
    conda:
        environment("build_kernel")
    threads: LIGHT_THREADS
    resources:
        **HEAVY,
    params:
        fingerprint=fingerprint("build_kernel"),
    shell:
        command("kernel", "build_kernel")


rule kernel:
    input:
        paths.kernel(),
        pass_force_on("kernel"),
