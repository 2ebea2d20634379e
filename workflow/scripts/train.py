import os

from upsafe.run.execute import run_job
from upsafe.steps.drift import Rebase, TrainFurther
from upsafe.steps.train import (
    Calibrate,
    FitBaseline,
    HardenGate,
    MakeBundle,
    ProfileRouting,
    ScanLayers,
    TrainExperts,
    TrainGate,
    TrainRouter,
)

if __name__ == "__main__":
    # TRL would report each run to the Hugging Face Hub, whose client reads this when it is first imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    run_job(
        Rebase,
        TrainFurther,
        Calibrate,
        FitBaseline,
        MakeBundle,
        ProfileRouting,
        ScanLayers,
        TrainExperts,
        TrainGate,
        HardenGate,
        TrainRouter,
    )
