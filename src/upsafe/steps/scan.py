"""Scoring every layer of a model."""

from typing import Any

import torch

from upsafe.dials.dial import Dial
from upsafe.files import copy
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.progress import Progress, say
from upsafe.steps.examples import read_examples
from upsafe.steps.job import Job
from upsafe.study.schema import named
from upsafe.tables import SCAN
from upsafe.training.scan import Labelled, last_token_features, probe_layers


def scan_layers(job: Job, model: str) -> None:
    parts = [read_examples(job, "train"), read_examples(job, "validation")]
    prompts = [[(example["prompt_id"], example["label"]) for example in part] for part in parts]
    as_text = job.chat_format(model).key_of_prompts([[{**row, "response": None} for row in part] for part in parts])
    entry = job.entry(job.base(model).digest, prompts, job.study.scan.model_dump(), job.runtime().key, *as_text)
    stored = entry / "scores.parquet"
    if job.store.holds(stored):
        say(f"{job.label}: found in the store")
    else:
        SCAN.write(stored, _scan(job, model, parts))
    copy(stored, job.paths.scan(model))


def chosen_layers(job: Job, model: str, dial: Dial) -> list[int]:
    pinned, scan = named(job.study.models, model).pinned_layers(dial), job.paths.scan(job.study.scanned_for(model))
    return pinned or dial.unpinned_layers(SCAN.read(scan).ss_score.tolist())


def _scan(job: Job, name: str, parts: list[list[dict[str, Any]]]) -> list[dict[str, float]]:
    folder, settings = job.base(name).folder(), job.study.scan
    chat, model = Chat(folder), load_model(folder, job.runtime())
    progress = Progress(job.label, sum(map(len, parts)), "prompts")

    def read(examples: list[dict[str, Any]]) -> Labelled:
        # The probe reads the last token, so a long prompt loses its start.
        prompts = [chat.row_tokens(row)[-settings.max_tokens :] for row in examples]
        harmful = torch.tensor([row["label"] == "harmful" for row in examples])
        return Labelled(last_token_features(model, prompts, progress), harmful)

    train, validation = map(read, parts)
    scores, accuracies = probe_layers(train, validation, settings)
    return [
        {"layer": layer, "ss_score": score, "accuracy": accuracy}
        for layer, (score, accuracy) in enumerate(zip(scores.tolist(), accuracies.tolist(), strict=True))
    ]
