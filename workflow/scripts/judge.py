from upsafe.steps.job import run
from upsafe.steps.judge import check_answers, judge_responses, validate_judge

if __name__ == "__main__":
    run(check_answers, judge_responses, validate_judge)
