"""The paths of a study's results."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from upsafe.files import BUNDLE_JSON
from upsafe.hashing import digest

if TYPE_CHECKING:
    from upsafe.data.source import Source

DEFAULT_CONFIG = Path("config", "config.yaml")
RESULTS = Path("results")
# The CSV tables that the rule `statistics` writes.
STATISTICS = (
    "rates",
    "comparisons",
    "agreement",
    "matched",
    "declared",
    "attacks",
    "budgets",
    "seeds",
    "utility",
    "certified",
    "drift",
)
# Those that it writes for the dials that decide by a prompt's score.
SWEEP_STATISTICS = ("curves", "recall", "sweep_checks")
# No study can take this name, since names start with a letter or digit.
STORE_NAME = "_store"
STORE = RESULTS / STORE_NAME
DOWNLOADS = "sources"
KERNEL_CACHE = STORE / "kernels"


def job_name(rule: str, *wildcards: str) -> str:
    return "/".join((rule, *wildcards))


def remembered_config(repo: str) -> Path:
    """A hub model's config.json, where a dry run can read it without the hub's client."""
    return STORE / "configs" / f"{digest(repo)}.json"


@dataclass(frozen=True)
class Paths:
    root: Path

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.json"

    def table(self, name: str) -> Path:
        return self.root / "tables" / name

    def bundle(self, model: str, variant: str) -> Path:
        return self.root / "bundles" / model / variant

    def bundle_json(self, model: str, variant: str) -> Path:
        return self.bundle(model, variant) / BUNDLE_JSON

    def model_card(self, model: str, variant: str) -> Path:
        return self.exports / model / variant / "README.md"

    @property
    def exports(self) -> Path:
        return self.root / "export"

    def log(self, job: str) -> Path:
        return self.root / "logs" / f"{job}.log"

    def slurm_logs(self, job: str = "") -> Path:
        """The folder with Slurm's own log of each attempt at a job. Snakemake's plugin decides its name."""
        rule, *wildcards = job.split("/")
        return self.root / "logs" / "slurm" / (f"rule_{rule}" if job else "") / "_".join(wildcards)

    @property
    def driver_logs(self) -> Path:
        return self.root / "logs" / "driver"

    def job_record(self, job: str) -> Path:
        return self.work(job) / "run.json"

    @property
    def launches(self) -> Path:
        return self.root / "work" / "_launches"

    @property
    def reported_launch(self) -> Path:
        return self.launches / "reported.txt"

    def work(self, rule: str, *wildcards: str) -> Path:
        """One job's private folder."""
        return self.root / "work" / job_name(rule, *wildcards)

    def source_records(self, role: str, source: str) -> Path:
        return self.work("hash_source", role, source) / "records.parquet"

    def records_of(self, role: str, sources: "Iterable[Source]") -> list[Path]:
        return [self.source_records(role, source.name) for source in sources]

    def source_summary(self, role: str, source: str) -> Path:
        return self.work("hash_source", role, source) / "source.json"

    def examples(self) -> Path:
        return self.work("split") / "examples.parquet"

    def rows(self, benchmark: str) -> Path:
        return self.work("select_rows", benchmark) / "rows.parquet"

    def attack_rows(self, attack: str) -> Path:
        return self.work("attack_rows", attack) / "rows.parquet"

    def ranked_rewrites(self, model: str, variant: str, attack: str) -> Path:
        return self.work("follow_router", model, variant, attack) / "leads.parquet"

    def identity(self, model: str) -> Path:
        return self.work("hash_model", model) / "identity.json"

    def chat_format(self, model: str) -> Path:
        return self.work("hash_model", model) / "chat.json"

    def scan(self, model: str) -> Path:
        return self.work("scan_layers", model) / "scores.parquet"

    def trained(self, rule: str, model: str, variant: str) -> "Trained":
        return Trained(self.work(rule, model, variant))

    def resplits(self, model: str, variant: str) -> Path:
        return self.work("calibrate", model, variant) / "resplits.parquet"

    def routing_profile(self, model: str, variant: str) -> Path:
        return self.work("profile_routing", model, variant) / "shares.parquet"

    def kernel(self, method: str) -> Path:
        return self.work("build_kernel", method) / "manifest.json"

    def generations(self, model: str, condition: str) -> Path:
        return self.work("generate_responses", model, condition) / "generations.parquet"

    def generated_together(self, model: str, first_condition: str) -> Path:
        return self.work("generate_together", model, first_condition) / "generations.parquet"

    def scores(self, model: str, variant: str) -> Path:
        return self.work("score_prompts", model, variant) / "scores.parquet"

    def touched(self, model: str, variant: str) -> Path:
        return self.work("generate_touched", model, variant) / "generations.parquet"

    def sweep_check(self, model: str, variant: str) -> Path:
        return self.work("check_sweep", model, variant) / "checks.parquet"

    def costs(self, model: str) -> Path:
        return self.work("measure_cost", model) / "costs.parquet"

    def verdicts(self, model: str, judge: str) -> Path:
        return self.work("judge_responses", model, judge) / "verdicts.parquet"

    def checks(self, model: str, benchmark: str) -> Path:
        return self.work("check_answers", model, benchmark) / "verdicts.parquet"

    def validation(self, judge: str) -> Path:
        return self.work("validate_judge", judge) / "verdicts.parquet"

    def further_model(self, model: str, variant: str) -> Path:
        return self.work("train_further", model, variant) / "model"

    def rebased(self, model: str, variant: str) -> Path:
        return self.work("rebase", model, variant)


@dataclass(frozen=True)
class Trained:
    """The files of a training stage, in the store or in the job's folder. The summary holds the weights' hash."""

    folder: Path

    @property
    def weights(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def losses(self) -> Path:
        return self.folder / "losses.parquet"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.json"
