rule build_kernel:
    """Compile the Triton routing kernel and check it against the PyTorch reference."""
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
