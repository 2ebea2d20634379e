from upsafe.run.execute import run_job
from upsafe.steps.follow_router import FollowRouter
from upsafe.steps.generate import BuildKernel, GenerateResponses
from upsafe.steps.sweep import CheckSweep, GenerateTouched, ScorePrompts
from upsafe.steps.together import GenerateTogether

if __name__ == "__main__":
    run_job(BuildKernel, GenerateResponses, GenerateTogether, FollowRouter, ScorePrompts, GenerateTouched, CheckSweep)
