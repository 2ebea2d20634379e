"""What SafeStart adds to training: the base model's drafts, and the gate."""

import time
from typing import Any

from upsafe.dials.safestart.dial import SafeStart
from upsafe.errors import UserError
from upsafe.files import copy
from upsafe.model.bundle import as_fitted_on
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.model.layer import decoder_layers
from upsafe.progress import Progress, say
from upsafe.steps.drafts import drafts_of
from upsafe.steps.examples import examples_of, with_own_answers_marked
from upsafe.steps.job import Job
from upsafe.steps.scan import chosen_layers
from upsafe.steps.stored import store_trained, train_once
from upsafe.study.paths import Trained
from upsafe.study.plan import trainer
from upsafe.study.schema import named
from upsafe.tables import DRAFTS
from upsafe.training.targets import drop_unshortenable


def draft_openings(job: Job, model: str, variant: str) -> None:
    dial = named(job.study.safestarts, variant)
    examples = examples_of(job, dial, "train")
    answers = drafts_of(job, model, examples, dial.targets, dial.opening_tokens)
    say(f"{job.label}: {len(examples) - len(answers)} prompts left out as too long")
    drafts = {key: answer["response"] for key, answer in answers.items()}
    DRAFTS.write(job.paths.drafts(model, variant), (row | {"draft": drafts.get(row["prompt_id"])} for row in examples))


def drafted(job: Job, model: str, dial: SafeStart) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The records that SafeStart trains on, and a count of each reason for which one is left out."""
    rows = DRAFTS.read_rows(job.paths.drafts(model, trainer(job.study, "draft_openings", dial.name)))
    fitting = [row | {"response": row["response"] or row["draft"]} for row in rows if row["draft"] is not None]
    fitting = with_own_answers_marked(job, dial.name, fitting, dial.targets)
    keeps_all = dial.targets.refusals == "whole"
    records = fitting if keeps_all else drop_unshortenable(fitting, dial.targets)
    for label in ("harmful", "benign"):
        if not any(record["label"] == label for record in records):
            keys = "targets.refusals" if label == "harmful" and not keeps_all else "calibration_share"
            raise UserError(f"variants.{dial.name}: no {label} example is left; see its targets.max_tokens and {keys}")
    return records, {"too_long": len(rows) - len(fitting), "not_refused": len(fitting) - len(records)}


def train_gate(job: Job, model: str, variant: str) -> None:
    dial, base, runtime = named(job.study.safestarts, variant), job.base(model), job.runtime()
    layer, (records, _) = min(chosen_layers(job, model, dial)), drafted(job, model, dial)
    depends_on = base.digest, layer, records, dial.opening_tokens, dial.gate_settings(), runtime.key
    stored = Trained(job.entry(*depends_on, *job.chat_format(model).key_of_prompts(records)))

    def train() -> None:
        from upsafe.dials.safestart.gate import fit_gate, read_tokens

        started = time.monotonic()
        network, progress = load_model(base.folder(), runtime), Progress(job.label, len(records), "prompts")
        del decoder_layers(network)[layer + 1 :]
        chat = Chat(base.folder())
        first, later = read_tokens(network, layer, records, chat, dial.opening_tokens, dial.seed, progress)
        gate = fit_gate(layer, first, later, dial.stage2.l2_weight)
        benign = {row["behaviour_id"] for row in records if row["label"] == "benign"}
        summary = {
            "layer": layer,
            "examples": len(records),
            "tokens": len(first.features) + len(later.features),
            "runtime": runtime.describe(),
        }
        store_trained(stored, gate.weights() | as_fitted_on(benign), summary, time.monotonic() - started)

    train_once(job, stored, train)
    output = job.paths.trained(job.rule, model, variant)
    copy(stored.weights, output.weights)
    copy(stored.summary, output.summary)
