from upsafe.steps.generate import generate_responses
from upsafe.steps.job import run
from upsafe.steps.search import follow_router

if __name__ == "__main__":
    run(follow_router, generate_responses)
