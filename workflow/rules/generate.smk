# Answer the benchmarks and attacks under each condition.

from upsafe.steps.follow_router import FollowRouter
from upsafe.steps.generate import BuildKernel, GenerateResponses
from upsafe.steps.sweep import CheckSweep
from upsafe.steps.together import GenerateTogether


rule build_kernel:
    """Tune one routing method's Triton kernels, compile them, and check them against the PyTorch reference."""
    input:
        inputs_of(BuildKernel),
    output:
        outputs_of(BuildKernel),
    log:
        log_of(BuildKernel),
    conda:
        environment_of(BuildKernel)
    threads: threads_of(BuildKernel)
    resources:
        **resources_of(BuildKernel),
    params:
        fingerprint=fingerprint_of(BuildKernel),
    shell:
        command("generate.py", BuildKernel)


rule follow_router:
    """Find the rewrites with the lowest routing scores, for an attack that reads the dial's router."""
    input:
        inputs_of(FollowRouter),
    output:
        outputs_of(FollowRouter),
    log:
        log_of(FollowRouter),
    conda:
        environment_of(FollowRouter)
    threads: threads_of(FollowRouter)
    resources:
        **resources_of(FollowRouter),
    params:
        fingerprint=fingerprint_of(FollowRouter),
    shell:
        command("generate.py", FollowRouter)


rule generate_together:
    """With `pool_size`: answer several conditions of one variant, starting its model once."""
    input:
        inputs_of(GenerateTogether),
    output:
        outputs_of(GenerateTogether),
    log:
        log_of(GenerateTogether),
    conda:
        environment_of(GenerateTogether)
    threads: threads_of(GenerateTogether)
    resources:
        **resources_of(GenerateTogether),
    params:
        fingerprint=fingerprint_of(GenerateTogether),
    shell:
        command("generate.py", GenerateTogether)


rule generate_responses:
    """Answer the rows of every benchmark and attack under one condition, with its bundle or fitted weights."""
    input:
        inputs_of(GenerateResponses),
    output:
        outputs_of(GenerateResponses),
    log:
        log_of(GenerateResponses),
    wildcard_constraints:
        condition=one_of(each for each in study.conditions if each.variant.answers_from != "network"),
    conda:
        environment_of(GenerateResponses)
    threads: threads_of(GenerateResponses)
    resources:
        **resources_of(GenerateResponses),
    params:
        fingerprint=fingerprint_of(GenerateResponses),
    shell:
        command("generate.py", GenerateResponses)


# A job that calls an endpoint runs on the driver's node, since a compute node may have no network.
use rule generate_responses as generate_at_endpoint with:
    wildcard_constraints:
        condition=one_of(each for each in study.conditions if each.variant.answers_from == "network"),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    generate_at_endpoint,


rule kernel:
    input:
        all_outputs_of(BuildKernel),


rule generate:
    input:
        all_outputs_of(GenerateResponses, CheckSweep),
