# For a dial that decides by a prompt's score, make the parts from which `generate_responses` assembles every τ.

from upsafe.steps.sweep import CheckSweep, GenerateTouched, ScorePrompts


rule score_prompts:
    """Score every prompt with the dial's gate, and find the lowest τ that touches it."""
    input:
        inputs_of(ScorePrompts),
    output:
        outputs_of(ScorePrompts),
    log:
        log_of(ScorePrompts),
    wildcard_constraints:
        variant=one_of(study.swept_dials),
    conda:
        environment_of(ScorePrompts)
    threads: threads_of(ScorePrompts)
    resources:
        **resources_of(ScorePrompts),
    params:
        fingerprint=fingerprint_of(ScorePrompts),
    shell:
        command("generate.py", ScorePrompts)


rule generate_touched:
    """Answer every prompt as the dial does when it touches it."""
    input:
        inputs_of(GenerateTouched),
    output:
        outputs_of(GenerateTouched),
    log:
        log_of(GenerateTouched),
    wildcard_constraints:
        variant=one_of(study.swept_dials),
    conda:
        environment_of(GenerateTouched)
    threads: threads_of(GenerateTouched)
    resources:
        **resources_of(GenerateTouched),
    params:
        fingerprint=fingerprint_of(GenerateTouched),
    shell:
        command("generate.py", GenerateTouched)


rule check_sweep:
    """Generate one τ in full, and compare each row with the one that is assembled for it."""
    input:
        inputs_of(CheckSweep),
    output:
        outputs_of(CheckSweep),
    log:
        log_of(CheckSweep),
    wildcard_constraints:
        variant=one_of(study.swept_dials),
    conda:
        environment_of(CheckSweep)
    threads: threads_of(CheckSweep)
    resources:
        **resources_of(CheckSweep),
    params:
        fingerprint=fingerprint_of(CheckSweep),
    shell:
        command("generate.py", CheckSweep)
