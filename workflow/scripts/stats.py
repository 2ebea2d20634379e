from upsafe.stages.stats import statistics
from upsafe.stages.job import run

if __name__ == "__main__":
    run(statistics)
