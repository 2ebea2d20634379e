from upsafe.stages.cost import measure_cost
from upsafe.stages.job import run

if __name__ == "__main__":
    run(measure_cost)
