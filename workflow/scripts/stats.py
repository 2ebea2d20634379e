from upsafe.stages.job import run
from upsafe.stages.stats import statistics, tabulate_costs

if __name__ == "__main__":
    run(statistics, tabulate_costs)
