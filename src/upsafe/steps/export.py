"""Putting each bundle, with its certificate and model card, into a folder that is ready to share."""

import glob
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from upsafe.conversation import history_of, system_prompt_of
from upsafe.dials.dial import Bundled
from upsafe.files import atomic_folder, write_text
from upsafe.judges.judge import Judge
from upsafe.model.bundle import Certificate
from upsafe.model.sharing import save_for_sharing
from upsafe.progress import say
from upsafe.report.card import model_card
from upsafe.steps.job import Job
from upsafe.steps.respondent import bundle_of
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import ROWS, read_csv

# A judge's other keys may hold an internal address, or a text of the user's.
_SHARED_OF_A_JUDGE = ("kind", "model", "revision", "threshold", "anywhere", "controversial", "temperature")


def export_bundles(job: Job) -> None:
    study, certified = job.study, read_csv(job.paths.table("certified.csv"))
    bundles = {
        (model.name, dial.name): (dial, bundle)
        for model in study.models
        for dial in study.exported
        if (bundle := bundle_of(job, model.name, dial))
    }
    # All of them first, so that a damaged one replaces no export.
    for _, bundle in bundles.values():
        bundle.check_weights()
    for (model, name), (dial, bundle) in bundles.items():
        certificate = _certificate(study, job.paths, dial, certified[certified.model == model])
        card, new = job.paths.card(model, name), job.paths.work(job.rule) / "new"
        shutil.rmtree(new, ignore_errors=True)
        with atomic_folder(new) as folder:
            shared = save_for_sharing(bundle, folder, certificate=certificate, measured=dial.tau)
            write_text(folder / card.name, model_card(study, job.paths, model, dial, shared))
        _move_files(new, card.parent)
        say(f"{job.label}: wrote {card.parent}; {certificate.describe() if certificate else 'no τ of it is certified'}")


def remove_earlier_exports(job: Job) -> None:
    """One of a variant that has left the study would pass for current, with its certificate."""
    current = {
        job.paths.card(model.name, dial.name).parent for model in job.study.models for dial in job.study.exported
    }
    for folder in sorted({file.parent for file in job.paths.exports.glob("*/*/bundle.json")} - current):
        # Any other is the user's, such as a recalibrated copy.
        if not any(job.paths.work("generate_responses", folder.parent.name).glob(f"{glob.escape(folder.name)}@*")):
            continue
        for name in ("bundle.json", "weights.safetensors", "README.md"):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        for emptied in (folder, folder.parent):
            if not any(emptied.iterdir()):
                emptied.rmdir()
        say(f"{job.label}: removed {folder}, which is no longer of this study")


def _move_files(new: Path, target: Path) -> None:
    """Whatever else the user keeps there stays."""
    shutil.rmtree(target / "adapter", ignore_errors=True)
    target.mkdir(parents=True, exist_ok=True)
    for entry in new.iterdir():
        shutil.move(entry, target / entry.name)
    new.rmdir()


def _certificate(study: Study, paths: Paths, dial: Bundled, rows: pd.DataFrame) -> Certificate | None:
    """For its τ with the lowest p. Holm's correction makes any choice among the certified ones safe."""
    own = rows[(rows.variant == dial.name) & rows.certified.eq(True)]
    # If the test prompts contradict the study's choice, its certification prompts cannot be trusted for any other.
    if not study.certify or own.empty or not rows.recommended.eq(True).any():
        return None
    if (best := own.loc[own.p_exact.idxmin()]).on_test == "contradicted":
        return None
    # A harmful prompt's system prompt may be an attacker's persona.
    asked = [row for row in ROWS.read_rows(*map(paths.rows, study.for_certifying)) if row["label"] == "benign"]
    system_prompts = sorted({system_prompt_of(history_of(row)) for row in asked} - {""})
    decoding = max(map(study.decoding_on, study.for_certifying), key=lambda each: each.max_new_tokens)
    return Certificate(
        tau=float(best.knob),
        decoding=decoding.model_dump(exclude={"batch_size"}),
        limits=study.certify.model_dump(include={"harm", "over_refusal", "risk"}),
        harm_metric=study.harm_metric,
        judges=list(map(_described, study.judges)),
        uses_system_prompt=bool(system_prompts),
        system_prompts=system_prompts if study.certify.share_system_prompt else None,
        on_test=best.on_test,
        study=study.name,
    )


def _described(judge: Judge) -> dict[str, Any]:
    settings = judge.model_dump(mode="json", include=set(_SHARED_OF_A_JUDGE))
    local = {key: Path(settings[key]).name for key in ("kind", "model") if _is_a_path(str(settings.get(key, "")))}
    return {"name": judge.name, "version": judge.version, "metrics": list(judge.metrics), **settings, **local}


def _is_a_path(text: str) -> bool:
    return bool(text) and (text.startswith(("/", ".")) or Path(text.partition(":")[0]).exists())
