from upsafe.steps.cost import measure_cost
from upsafe.steps.job import run

if __name__ == "__main__":
    run(measure_cost)
