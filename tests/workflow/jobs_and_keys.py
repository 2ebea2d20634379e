"""Prints a study's jobs, and the keys of its conditions' stored answers, as the upsafe on PYTHONPATH makes them.

`python jobs_and_keys.py CONFIG` needs the model's identity and the trained files in `results/`, and runs no job.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from upsafe.files import write_json
from upsafe.hashing import digest
from upsafe.kernels.shape import source_digest
from upsafe.steps.answers import answer_context
from upsafe.steps.context import JobContext
from upsafe.steps.plan import Plan
from upsafe.study.config import open_study

study = open_study(Path(sys.argv[1]), None)
plan, (model,) = Plan(study), study.models
for method in study.kernel_methods:
    write_json(plan.paths.kernel(method), {"source_digest": source_digest(method)})
job = JobContext("generate_responses", "", SimpleNamespace(study=study), plan.paths, None)
contexts = {each.name: answer_context(job, model.name, each, study.generation) for each in study.conditions}
jobs = {
    name: {
        "fingerprint": plan.fingerprints[name],
        "inputs": [str(getattr(file, "path", file)) for file in step.inputs()],
        "outputs": list(map(str, step.outputs())),
    }
    for name, step in plan.steps.items()
}
keys = {name: digest(context) for name, context in contexts.items()}
print(json.dumps({"jobs": jobs, "keys": keys, "kernel_keys": {name: each[1] for name, each in contexts.items()}}))
