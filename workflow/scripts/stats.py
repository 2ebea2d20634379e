from upsafe.run.execute import run_job
from upsafe.steps.stats import MeasureCost, Statistics, TabulateCosts

if __name__ == "__main__":
    run_job(MeasureCost, Statistics, TabulateCosts)
