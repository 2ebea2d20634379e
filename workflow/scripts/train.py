from upsafe.stages.baseline import fit_baseline
from upsafe.stages.bundle import bundle, profile_routing
from upsafe.stages.job import run
from upsafe.stages.train import train_experts, train_router

if __name__ == "__main__":
    run(bundle, fit_baseline, profile_routing, train_experts, train_router)
