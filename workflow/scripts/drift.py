import os

from upsafe.steps.job import run

if __name__ == "__main__":
    # TRL would report each run to the hub. Its client reads this when it is first imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from upsafe.steps.drift import rebase, train_further

    run(rebase, train_further)
