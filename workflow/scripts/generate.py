from upsafe.stages.generate import generate_responses
from upsafe.stages.job import run

if __name__ == "__main__":
    run(generate_responses)
