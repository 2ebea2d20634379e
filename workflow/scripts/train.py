from upsafe.steps.bundle import bundle, profile_routing

from upsafe.steps.baseline import fit_baseline
from upsafe.steps.job import run
from upsafe.steps.train import train_experts, train_router

if __name__ == "__main__":
    run(bundle, fit_baseline, profile_routing, train_experts, train_router)
