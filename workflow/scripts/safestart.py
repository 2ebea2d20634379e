from upsafe.stages.calibrate import calibrate
from upsafe.stages.job import run
from upsafe.stages.safestart import draft_openings, train_gate

if __name__ == "__main__":
    run(calibrate, draft_openings, train_gate)
