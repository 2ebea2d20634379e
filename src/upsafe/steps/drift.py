"""Whether a dial outlives further training of its base: training the base on, and moving the dial onto it."""

import shutil
import time

from upsafe.defences.controls import FurtherTrained
from upsafe.defences.external import CheckpointModel
from upsafe.files import link_or_copy, read_json, write_json
from upsafe.model.base import BaseIdentity, identify, identify_folder
from upsafe.model.bundle import Bundle
from upsafe.model.chat_settings import chosen_by_the_user
from upsafe.progress import say
from upsafe.steps.examples import by_split_id
from upsafe.steps.job import Job
from upsafe.steps.stored import train_once
from upsafe.store import record_seconds
from upsafe.study.paths import Trained
from upsafe.study.schema import named
from upsafe.tables import PREFERENCES


def train_further(job: Job, model: str, name: str) -> None:
    variant = named(job.study.further_trained, name)
    rows = PREFERENCES.read_rows(job.paths.records("further", variant.data.name))
    records = sorted(map(by_split_id, rows), key=lambda row: row["prompt_id"])
    depends_on = job.base(model).digest, records, variant.training_settings(), job.runtime().key
    stored = Trained(job.entry(*depends_on, *job.chat_format(model).key_of_prompts(records)))
    train_once(job, stored, lambda: _train(job, model, variant, records, stored))
    shutil.rmtree(target := job.paths.further_model(model, name), ignore_errors=True)
    for file in (stored.folder / "model").iterdir():
        link_or_copy(file, target / file.name)
    write_json(job.paths.trained(job.rule, model, name).summary, read_json(stored.summary))


def rebase(job: Job, model: str, name: str) -> None:
    variant = named(job.study.rebased, name)
    base = model_of(job, model, variant.onto)
    bundle, fitted = Bundle.open(job.paths.bundle(model, variant.dial)).moved_to(base), None
    if variant.recalibrate:
        # Not at the top: generation imports this module in vLLM's environment.
        from upsafe.steps.dial_job import WorkflowDialJob

        dial = named(job.study.dials, variant.dial)
        fitted = dial.recalibrate(WorkflowDialJob(job, model, dial, base), bundle)
    bundle.saved(job.paths.rebased(model, name), fitted)


def model_of(job: Job, model: str, name: str) -> BaseIdentity:
    """Of a variant that is further trained or a checkpoint."""
    variant = named(job.study.variants, name)
    if not isinstance(variant, CheckpointModel):
        summary = read_json(job.paths.trained("train_further", model, name).summary)
        return BaseIdentity(**summary["model"], source=str(job.paths.further_model(model, name)))
    return identify(variant.model, variant.revision).with_chat(chosen_by_the_user(job.base(model).chat))


def _train(job: Job, model: str, variant: FurtherTrained, records: list[dict[str, object]], stored: Trained) -> None:
    from upsafe.training.further import CHECKPOINT_MARKS, Trainer

    scratch, folder, started = stored.folder / "checkpoints", stored.folder / "model", time.monotonic()
    # A forced job starts over.
    if not all(map(job.store.holds, scratch.glob(CHECKPOINT_MARKS))):
        shutil.rmtree(scratch)
    stored.summary.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    rank = None if variant.rank == "full" else variant.rank
    trainer = Trainer(job.base(model).folder(), job.runtime(), rank, variant.training, variant.seed)
    fitted = trainer.train(job.label, variant.objective, records, scratch, folder)
    identity = {key: value for key, value in identify_folder(folder).described().items() if key != "source"}
    record_seconds(stored.folder, time.monotonic() - started)
    write_json(stored.summary, {"fitted": fitted, "model": identity, "runtime": job.runtime().describe()})
    shutil.rmtree(scratch, ignore_errors=True)
    say(f"{job.label}: " + ", ".join(f"{key} {value:g}" for key, value in fitted.items()))
