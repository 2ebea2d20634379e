from upsafe.steps.job import run
from upsafe.steps.stats import statistics, tabulate_costs
from upsafe.steps.validation import tabulate_judges

if __name__ == "__main__":
    run(statistics, tabulate_costs, tabulate_judges)
