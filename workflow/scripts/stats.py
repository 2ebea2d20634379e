from upsafe.stages.job import run
from upsafe.stages.stats import statistics, tabulate_costs
from upsafe.stages.validation import tabulate_judges

if __name__ == "__main__":
    run(statistics, tabulate_costs, tabulate_judges)
