from upsafe.stages.generate import generate_responses
from upsafe.stages.job import run
from upsafe.stages.search import follow_router

if __name__ == "__main__":
    run(follow_router, generate_responses)
