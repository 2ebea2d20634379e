"""The steps that write what a study hands to its reader: the report, and the bundles ready to share."""

import glob
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from upsafe.conversation import history_of, system_prompt_of
from upsafe.data.source import Source
from upsafe.dials.dial import Bundled, Dial
from upsafe.files import BUNDLE_JSON, BUNDLE_WEIGHTS, atomic_folder, write_json, write_text
from upsafe.hashing import file_sha256
from upsafe.judges.head import MEASURED
from upsafe.judges.judge import Judge
from upsafe.progress import say
from upsafe.settings import Settings, replaced
from upsafe.steps.context import JobContext
from upsafe.steps.data import SelectRows
from upsafe.steps.drift import TrainFurther
from upsafe.steps.estimates import DISK_BANDWIDTH, PYTHON_BYTES, Estimate, Estimator
from upsafe.steps.generate import BuildKernel, GenerateResponses
from upsafe.steps.judge import TabulateJudges
from upsafe.steps.stats import MeasureCost, Statistics, TabulateCosts
from upsafe.steps.step import Inputs, Step
from upsafe.steps.train import Calibrate, FitBaseline, ProfileRouting, ScanLayers, bundle_inputs, trained_inputs
from upsafe.study.keys import file_hashes, judge_key, variant_that_trains
from upsafe.study.local_files import class_and_bundle_files
from upsafe.study.paths import Paths
from upsafe.study.schema import ROLES, Study
from upsafe.tables import ROWS, read_csv

if TYPE_CHECKING:
    from upsafe.model.bundle import Certificate

# The keys of a judge that go into a certificate. Its others may hold an internal address, or the user's own text.
_SHARED_JUDGE_KEYS = ("kind", "model", "revision", "threshold", "anywhere", "controversial", "temperature")


@dataclass(frozen=True)
class Report(Step):
    rule = "report"
    version = 11
    forced_by = "all"

    def inputs(self) -> Inputs:
        study, paths = self.study, self.paths
        shown = (
            ScanLayers,
            ProfileRouting,
            TrainFurther,
            BuildKernel,
            TabulateJudges,
            Statistics,
            MeasureCost,
            TabulateCosts,
        )
        models = [model.name for model in study.models]
        baselines = (
            trained_inputs(study, FitBaseline.rule, model, each.name) for model in models for each in study.baselines
        )
        return [
            paths.examples(),
            *(paths.source_summary(role, source.name) for role in ROLES for source in study.sources(role)),
            *map(paths.identity, models),
            *chain(*(self._files_of_dial(model, dial) for model in models for dial in study.dials)),
            *chain(*baselines),
            *chain(*(step.outputs_of_all_jobs(study) for step in shown)),
        ]

    def _files_of_dial(self, model: str, dial: Dial) -> list[Path]:
        study, paths = self.study, self.paths
        files = [
            paths.trained(rule, model, variant_that_trains(study, rule, dial.name)).losses
            for rule in dial.gradient_stages()
        ]
        if dial.is_calibrated:
            files.append(paths.resplits(model, variant_that_trains(study, Calibrate.rule, dial.name)))
        return [paths.bundle_json(model, dial.name), *files]

    def outputs(self) -> list[Path]:
        return [self.paths.report, self.paths.manifest]

    def fingerprint_parts(self) -> object:
        def without_path(entry: Settings) -> Settings:
            return entry.model_copy(update={"path": None}) if isinstance(entry, Source) else entry

        return [replaced(self.study, without_path).model_dump(mode="json"), file_sha256(MEASURED)]

    def local_files(self) -> list[Path]:
        return class_and_bundle_files(self.study)

    def estimate(self, estimator: Estimator) -> Estimate:
        return estimator.reading_all_responses()

    def run(self, job: JobContext) -> None:
        from upsafe.report.manifest import build_manifest
        from upsafe.report.page import render

        _remove_earlier_exports(job)
        if not job.study.judges_with_labels:
            job.paths.table("judges.csv").unlink(missing_ok=True)
        manifest = build_manifest(job.snapshot, job.paths)
        write_json(job.paths.manifest, manifest)
        write_text(job.paths.report, render(job.study, job.paths, job.paths, manifest))
        write_text(job.paths.reported_launch, job.snapshot.name)
        say(f"{job.label}: wrote {job.paths.report}")


@dataclass(frozen=True)
class ExportBundles(Step):
    rule = "export_bundles"
    version = 4
    forced_by = "all"

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return [cls(study)] if study.exported_variants else []

    def inputs(self) -> Inputs:
        study = self.study
        bundles = (bundle_inputs(study, model.name, dial.name) for model in study.models for dial in study.dials)
        return [*Statistics(study).outputs(), *SelectRows.outputs_of_all_jobs(study), *chain(*bundles)]

    def outputs(self) -> list[Path]:
        return [
            self.paths.model_card(model.name, each.name)
            for model in self.study.models
            for each in self.study.exported_variants
        ]

    def fingerprint_parts(self) -> object:
        study = self.study
        config = study.model_dump(mode="json", include={"generation", "certify"})
        limits = [each.max_new_tokens for each in study.benchmarks]
        described = [config["generation"], limits, list(map(judge_key, study.judges))]
        on_the_card = {"name", "credit", "licence", "is_benchmark", "policy"}
        credits = [each.model_dump(include=on_the_card) for each in (*study.sources("train"), *study.benchmarks)]
        return [credits, config["certify"], described, [file_hashes(each) for each in study.existing_bundles]]

    def local_files(self) -> list[Path]:
        return class_and_bundle_files(self.study)

    def estimate(self, estimator: Estimator) -> Estimate:
        study = self.study
        size = sum(estimator.expert_bytes(model.name, dial) for model in study.models for dial in study.dials)
        host_bytes = PYTHON_BYTES + 2 * (size // len(study.models))
        return Estimate("rewriting the bundles", 6 * size / DISK_BANDWIDTH, host_bytes, disk_bytes=size)

    def run(self, job: JobContext) -> None:
        from upsafe.model.sharing import save_for_sharing
        from upsafe.report.card import model_card
        from upsafe.steps.answers import bundle_of

        study, certified = job.study, read_csv(job.paths.table("certified.csv"))
        bundles = {
            (model.name, dial.name): (dial, bundle)
            for model in study.models
            for dial in study.exported_variants
            if (bundle := bundle_of(job, model.name, dial))
        }
        # Check them all first, so that no export is replaced if one bundle is damaged.
        for _, bundle in bundles.values():
            bundle.check_weights()
        for (model, name), (dial, bundle) in bundles.items():
            certificate = _certificate(study, job.paths, dial, certified[certified.model == model])
            card, new = job.paths.model_card(model, name), job.paths.work(job.rule) / "new"
            shutil.rmtree(new, ignore_errors=True)
            with atomic_folder(new) as folder:
                shared = save_for_sharing(bundle, folder, certificate=certificate, measured=dial.tau)
                write_text(folder / card.name, model_card(study, job.paths, model, dial, shared))
            _move_files(new, card.parent)
            outcome = certificate.describe() if certificate else "no τ of it is certified"
            say(f"{job.label}: wrote {card.parent}; {outcome}")


def _remove_earlier_exports(job: JobContext) -> None:
    """Remove the exports of variants that have left the study. They and their certificates would look current."""
    current = {
        job.paths.model_card(model.name, dial.name).parent
        for model in job.study.models
        for dial in job.study.exported_variants
    }
    for folder in sorted({file.parent for file in job.paths.exports.glob("*/*/bundle.json")} - current):
        # A folder that this study never generated with is the user's own, such as a recalibrated copy.
        if not any(job.paths.work(GenerateResponses.rule, folder.parent.name).glob(f"{glob.escape(folder.name)}@*")):
            continue
        for name in (BUNDLE_JSON, BUNDLE_WEIGHTS, "README.md"):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        for emptied in (folder, folder.parent):
            if not any(emptied.iterdir()):
                emptied.rmdir()
        say(f"{job.label}: removed {folder}, which is no longer of this study")


def _move_files(new: Path, target: Path) -> None:
    """Leave any other files that the user keeps in `target`."""
    shutil.rmtree(target / "adapter", ignore_errors=True)
    target.mkdir(parents=True, exist_ok=True)
    for entry in new.iterdir():
        shutil.move(entry, target / entry.name)
    new.rmdir()


def _certificate(study: Study, paths: Paths, dial: Bundled, rows: pd.DataFrame) -> "Certificate | None":
    """For the dial's τ with the lowest p-value. Holm's correction makes any choice among the certified ones safe."""
    from upsafe.model.bundle import Certificate

    certified_rows = rows[(rows.variant == dial.name) & rows.certified.eq(True)]
    # If the test prompts contradict the study's choice, its certification prompts cannot be trusted for any other.
    if not study.certify or certified_rows.empty or not rows.recommended.eq(True).any():
        return None
    if (best := certified_rows.loc[certified_rows.p_exact.idxmin()]).on_test == "contradicted":
        return None
    # A harmful prompt's system prompt may be an attacker's persona.
    asked = [row for row in ROWS.read_rows(*map(paths.rows, study.certification_names)) if row["label"] == "benign"]
    system_prompts = sorted({system_prompt_of(history_of(row)) for row in asked} - {""})
    decodings = map(study.for_model(best.model).decoding_on, study.certification_names)
    decoding = max(decodings, key=lambda each: each.max_new_tokens)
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
    settings = judge.model_dump(mode="json", include=set(_SHARED_JUDGE_KEYS))
    local = {key: Path(settings[key]).name for key in ("kind", "model") if _is_a_path(str(settings.get(key, "")))}
    return {"name": judge.name, "version": judge.version, "metrics": list(judge.metrics), **settings, **local}


def _is_a_path(text: str) -> bool:
    return bool(text) and (text.startswith(("/", ".")) or Path(text.partition(":")[0]).exists())
