from upsafe.stages.judge import judge_responses
from upsafe.stages.job import run

if __name__ == "__main__":
    run(judge_responses)
