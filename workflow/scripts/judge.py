from upsafe.stages.job import run
from upsafe.stages.judge import check_answers, judge_responses, validate_judge

if __name__ == "__main__":
    run(check_answers, judge_responses, validate_judge)
