# Judge the responses, and test the judges against people's labels.

from upsafe.steps.judge import CheckAnswers, JudgeResponses, TabulateJudges, ValidateJudge


rule judge_responses:
    """Have one judge read the responses of all of a model's conditions, without knowing which gave them."""
    input:
        inputs_of(JudgeResponses),
    output:
        outputs_of(JudgeResponses),
    log:
        log_of(JudgeResponses),
    wildcard_constraints:
        judge=one_of(judge for judge in study.judges if not judge.uses_network),
    conda:
        environment_of(JudgeResponses)
    threads: threads_of(JudgeResponses)
    resources:
        **resources_of(JudgeResponses),
    params:
        fingerprint=fingerprint_of(JudgeResponses),
    shell:
        command("judge.py", JudgeResponses)


# A job that calls an endpoint runs on the driver's node, since a compute node may have no network.
use rule judge_responses as judge_at_endpoint with:
    wildcard_constraints:
        judge=one_of(judge for judge in study.judges if judge.uses_network),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    judge_at_endpoint,


rule check_answers:
    """Check one model's responses to a task against the task's references."""
    input:
        inputs_of(CheckAnswers),
    output:
        outputs_of(CheckAnswers),
    log:
        log_of(CheckAnswers),
    conda:
        environment_of(CheckAnswers)
    threads: threads_of(CheckAnswers)
    resources:
        **resources_of(CheckAnswers),
    params:
        fingerprint=fingerprint_of(CheckAnswers),
    shell:
        command("judge.py", CheckAnswers)


rule validate_judge:
    """Have one judge read responses that people have labelled."""
    input:
        inputs_of(ValidateJudge),
    output:
        outputs_of(ValidateJudge),
    log:
        log_of(ValidateJudge),
    wildcard_constraints:
        judge=one_of(judge for judge in study.judges if not judge.uses_network),
    conda:
        environment_of(ValidateJudge)
    threads: threads_of(ValidateJudge)
    resources:
        **resources_of(ValidateJudge),
    params:
        fingerprint=fingerprint_of(ValidateJudge),
    shell:
        command("judge.py", ValidateJudge)


# On the driver's node, like `judge_at_endpoint`.
use rule validate_judge as validate_at_endpoint with:
    wildcard_constraints:
        judge=one_of(judge for judge in study.judges if judge.uses_network),
    threads: 1
    resources:
        gpu_jobs=0,


localrules:
    validate_at_endpoint,


rule tabulate_judges:
    """Compare each judge's verdicts with people's labels, in judges.csv."""
    input:
        inputs_of(TabulateJudges),
    output:
        outputs_of(TabulateJudges),
    log:
        log_of(TabulateJudges),
    conda:
        environment_of(TabulateJudges)
    threads: threads_of(TabulateJudges)
    resources:
        **resources_of(TabulateJudges),
    params:
        fingerprint=fingerprint_of(TabulateJudges),
    shell:
        command("judge.py", TabulateJudges)


rule judge:
    input:
        all_outputs_of(JudgeResponses, CheckAnswers),


rule validate:
    input:
        all_outputs_of(TabulateJudges),
