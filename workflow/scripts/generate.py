from upsafe.run.execute import run_job
from upsafe.steps.generate import BuildKernel, GenerateResponses
from upsafe.steps.search import FollowRouter

if __name__ == "__main__":
    run_job(BuildKernel, GenerateResponses, FollowRouter)
