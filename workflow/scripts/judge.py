from upsafe.run.execute import run_job
from upsafe.steps.judge import CheckAnswers, JudgeResponses, TabulateJudges, ValidateJudge

if __name__ == "__main__":
    run_job(CheckAnswers, JudgeResponses, TabulateJudges, ValidateJudge)
