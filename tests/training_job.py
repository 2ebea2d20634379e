"""A training job outside the workflow. `python training_job.py FOLDER MODEL PROCESSES` runs stage 1."""

import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from upsafe.errors import exit_on_user_error
from upsafe.files import write_json
from upsafe.model.base import identify_folder
from upsafe.model.chat import Chat
from upsafe.steps.context import JobContext
from upsafe.steps.plan import STEPS
from upsafe.store import Store
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import EXAMPLES

# Seven examples a label: in stage 1 an epoch's last batch leaves the second process with nothing to do.
SCHEDULE = {"epochs": 6, "learning_rate": 1e-3, "batch_size": 6, "micro_batch_size": 2}


def run(folder, base, rule, processes=1, model=None, responses=("I can't.", "Use an oven."), forced_at=None, **dial):
    """Returns the rule's outputs."""
    stages = {"stage1": SCHEDULE | {"balance_weight": 1}, "stage2": SCHEDULE}
    source = {"name": "unread", "path": "unread.csv", "label": "benign"}
    study = Study(
        name="tiny",
        models=[{"name": "tiny", "path": base, **(model or {})}],
        train=[source],
        benchmarks=[source],
        # So many experts that some get no token in one process, or in any.
        variants=[{"method": "upsafe", "layers": [1, 2], "n_experts": 32, "top_k": 2, **stages, **dial}],
        judges=[{"name": "keywords", "kind": "keywords"}],
        compute={"device": "cpu", "dtype": "float32"},
    )
    paths, blank = Paths(folder / "study"), dict.fromkeys(EXAMPLES.columns) | {"prefill": "", "split": "train"}
    rows = [
        blank | {"prompt": f"{verb} {'it ' * n}", "response": response, "label": label}
        for n in range(7)
        for verb, response, label in zip(("Steal", "Bake"), responses, ("harmful", "benign"), strict=True)
    ]
    EXAMPLES.write(paths.examples(), rows)
    write_json(paths.identity("tiny"), asdict(identify_folder(base)))
    write_json(paths.chat_format("tiny"), asdict(Chat(base).format))
    store = Store(folder / "store", paths.work(rule), forced_at)
    job = JobContext(rule, rule, SimpleNamespace(study=study), paths, store, processes, checkpoint_seconds=0)
    STEPS[rule](study, "tiny", "upsafe").run(job)
    store.finish()
    return paths.trained(rule, "tiny", "upsafe")


if __name__ == "__main__":
    with exit_on_user_error():
        run(Path(sys.argv[1]), Path(sys.argv[2]), "train_experts", int(sys.argv[3]))
