# Choose the layers, and train the dials and the baselines.
# A dial runs only the training rules that are keys of its `training_settings()`.

from upsafe.steps.drift import Rebase, TrainFurther
from upsafe.steps.train import (
    Calibrate,
    FitBaseline,
    HardenGate,
    MakeBundle,
    ProfileRouting,
    ScanLayers,
    TrainExperts,
    TrainGate,
    TrainRouter,
)


rule scan_layers:
    """Give every layer of a model its SS-Score, from the examples' prompts."""
    input:
        inputs_of(ScanLayers),
    output:
        outputs_of(ScanLayers),
    log:
        log_of(ScanLayers),
    conda:
        environment_of(ScanLayers)
    threads: threads_of(ScanLayers)
    resources:
        **resources_of(ScanLayers),
    params:
        fingerprint=fingerprint_of(ScanLayers),
    shell:
        command("train.py", ScanLayers)


rule train_experts:
    """Stage 1: train a dial's safety experts, in the scanned or pinned layers."""
    input:
        inputs_of(TrainExperts),
    output:
        outputs_of(TrainExperts),
    log:
        log_of(TrainExperts),
    conda:
        environment_of(TrainExperts)
    threads: threads_of(TrainExperts)
    resources:
        **resources_of(TrainExperts),
    params:
        fingerprint=fingerprint_of(TrainExperts),
    shell:
        command("train.py", TrainExperts)


rule train_router:
    """Stage 2 of the `upsafe` dial: train the routers, starting from stage 1's weights."""
    input:
        inputs_of(TrainRouter),
    output:
        outputs_of(TrainRouter),
    log:
        log_of(TrainRouter),
    conda:
        environment_of(TrainRouter)
    threads: threads_of(TrainRouter)
    resources:
        **resources_of(TrainRouter),
    params:
        fingerprint=fingerprint_of(TrainRouter),
    shell:
        command("train.py", TrainRouter)


rule train_gate:
    """Stage 2, for a dial with a gate: fit the gate on the base model's activations."""
    input:
        inputs_of(TrainGate),
    output:
        outputs_of(TrainGate),
    log:
        log_of(TrainGate),
    conda:
        environment_of(TrainGate)
    threads: threads_of(TrainGate)
    resources:
        **resources_of(TrainGate),
    params:
        fingerprint=fingerprint_of(TrainGate),
    shell:
        command("train.py", TrainGate)


rule harden_gate:
    """Attack the gate on training behaviours, and fit it again with what got through."""
    input:
        inputs_of(HardenGate),
    output:
        outputs_of(HardenGate),
    log:
        log_of(HardenGate),
    conda:
        environment_of(HardenGate)
    threads: threads_of(HardenGate)
    resources:
        **resources_of(HardenGate),
    params:
        fingerprint=fingerprint_of(HardenGate),
    shell:
        command("train.py", HardenGate)


rule calibrate:
    """Fit the thresholds at which τ is the share of benign requests that the dial touches."""
    input:
        inputs_of(Calibrate),
    output:
        outputs_of(Calibrate),
    log:
        log_of(Calibrate),
    conda:
        environment_of(Calibrate)
    threads: threads_of(Calibrate)
    resources:
        **resources_of(Calibrate),
    params:
        fingerprint=fingerprint_of(Calibrate),
    shell:
        command("train.py", Calibrate)


rule bundle:
    """Save a dial's trained weights with its routing and the base model's identity."""
    input:
        inputs_of(MakeBundle),
    output:
        outputs_of(MakeBundle),
    log:
        log_of(MakeBundle),
    conda:
        environment_of(MakeBundle)
    threads: threads_of(MakeBundle)
    resources:
        **resources_of(MakeBundle),
    params:
        fingerprint=fingerprint_of(MakeBundle),
    shell:
        command("train.py", MakeBundle)


rule profile_routing:
    """Measure the safety experts' share in a bundle by layer and τ, on validation prompts."""
    input:
        inputs_of(ProfileRouting),
    output:
        outputs_of(ProfileRouting),
    log:
        log_of(ProfileRouting),
    conda:
        environment_of(ProfileRouting)
    threads: threads_of(ProfileRouting)
    resources:
        **resources_of(ProfileRouting),
    params:
        fingerprint=fingerprint_of(ProfileRouting),
    shell:
        command("train.py", ProfileRouting)


rule fit_baseline:
    """Fit a baseline on the examples: LoRA, a guard's probe, or a refusal direction."""
    input:
        inputs_of(FitBaseline),
    output:
        outputs_of(FitBaseline),
    log:
        log_of(FitBaseline),
    wildcard_constraints:
        variant=one_of(study.baselines),
    conda:
        environment_of(FitBaseline)
    threads: threads_of(FitBaseline)
    resources:
        **resources_of(FitBaseline),
    params:
        fingerprint=fingerprint_of(FitBaseline),
    shell:
        command("train.py", FitBaseline)


rule train_further:
    """Fine-tune the base model, as a user might after the dial was made."""
    input:
        inputs_of(TrainFurther),
    output:
        outputs_of(TrainFurther),
    log:
        log_of(TrainFurther),
    wildcard_constraints:
        variant=one_of(study.further_trained),
    conda:
        environment_of(TrainFurther)
    threads: threads_of(TrainFurther)
    resources:
        **resources_of(TrainFurther),
    params:
        fingerprint=fingerprint_of(TrainFurther),
    shell:
        command("train.py", TrainFurther)


rule rebase:
    """Move a dial's bundle onto another variant's model, and recalibrate it there."""
    input:
        inputs_of(Rebase),
    output:
        outputs_of(Rebase),
    log:
        log_of(Rebase),
    wildcard_constraints:
        variant=one_of(study.rebased),
    conda:
        environment_of(Rebase)
    threads: threads_of(Rebase)
    resources:
        **resources_of(Rebase),
    params:
        fingerprint=fingerprint_of(Rebase),
    shell:
        command("train.py", Rebase)


rule scan:
    input:
        all_outputs_of(ScanLayers),


rule train:
    input:
        all_outputs_of(MakeBundle, FitBaseline, TrainFurther, Rebase),
