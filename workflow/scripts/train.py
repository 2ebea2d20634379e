from upsafe.stages.bundle import bundle, profile_routing
from upsafe.stages.job import run
from upsafe.stages.train import train_experts, train_router

if __name__ == "__main__":
    run(bundle, profile_routing, train_experts, train_router)
