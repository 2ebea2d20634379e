from upsafe.run.execute import run_job
from upsafe.steps.data import AttackRows, HashModel, HashSource, SelectRows, Split

if __name__ == "__main__":
    run_job(AttackRows, HashModel, HashSource, SelectRows, Split)
