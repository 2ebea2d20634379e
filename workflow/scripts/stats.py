from upsafe.stages.job import run
from upsafe.stages.stats import statistics

if __name__ == "__main__":
    run(statistics)
