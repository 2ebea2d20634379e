from upsafe.stages.job import run
from upsafe.stages.judge import judge_responses

if __name__ == "__main__":
    run(judge_responses)
