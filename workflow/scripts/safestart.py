from upsafe.steps.calibrate import calibrate
from upsafe.steps.safestart import draft_openings, train_gate

from upsafe.steps.job import run

if __name__ == "__main__":
    run(calibrate, draft_openings, train_gate)
