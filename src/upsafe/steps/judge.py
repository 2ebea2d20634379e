"""The steps that give verdicts on responses. A judge sees each distinct exchange once, and never its condition."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from upsafe.analysis.exchanges import exchange_id, exchange_of, with_answer_starts
from upsafe.conversation import asked_in
from upsafe.data.source import Benchmark
from upsafe.defences.guard import GuardThatRefuses
from upsafe.files import timestamped_name
from upsafe.judges.guards import Guard
from upsafe.judges.judge import Judge, Scorer, judge_in_batches
from upsafe.judges.keywords import Keywords
from upsafe.judges.tasks.answers import checker
from upsafe.progress import say
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import ANSWER_TOKENS, GB, PROMPT_TOKENS, PYTHON_BYTES, Batches, Estimate, Estimator
from upsafe.steps.step import Inputs, Step
from upsafe.study import groups
from upsafe.study.keys import judge_key
from upsafe.study.local_files import files_of_entries
from upsafe.study.paths import Paths
from upsafe.study.schema import Study, named
from upsafe.tables import GENERATIONS, RECORDS, VERDICTS, write_csv

_CHECKED_AT_ONCE = 256
# A judge with small batches would otherwise fill the store with tens of thousands of files.
_SECONDS_BETWEEN_SHARDS = 60
_SECONDS_PER_CHECK = {"math": 0.05, "choice": 0.001, "code": 0.3}

Rows = Iterable[Mapping[str, Any]]


class JudgeStep(Step):
    """A step in which the judge named by the wildcard `judge` reads responses.

    It is not a dataclass, so that subclasses decide the order of the wildcards.
    """

    can_use_gpu = True

    judge: str

    @property
    def _judge(self) -> Judge:
        return named(self.study.judges, self.judge)

    def fingerprint_parts(self) -> object:
        return judge_key(self._judge)

    def local_files(self) -> list[Path]:
        return files_of_entries([self._judge])

    def pin(self) -> str | None:
        return getattr(self._judge, "revision", None)

    def vllm_options(self) -> dict[str, Any] | None:
        return self._judge.vllm_options()

    @property
    def needs_gpu(self) -> bool:
        return super().needs_gpu and self._judge.uses_gpu

    def _estimate(self, estimator: Estimator, rows: int, text_bytes: int) -> Estimate:
        judge = self._judge
        if isinstance(judge, Guard):
            prompt = 3 * PROMPT_TOKENS + ANSWER_TOKENS[False]
            batches = Batches(rows, math.ceil(rows / judge.batch_size), prompt, answer_tokens=20, max_new_tokens=128)
            estimate = estimator.decoding(estimator.workload.shape(judge), 0, judge.vllm, batches)
            return replace(estimate, host_bytes=estimate.host_bytes + text_bytes)
        seconds = 60 + rows * (5e10 / estimator.flops if judge.uses_gpu else 0.3 if judge.uses_network else 0.005)
        gpu_bytes = 4 * GB * judge.uses_gpu
        return Estimate("a fixed cost for each response", seconds, PYTHON_BYTES + text_bytes, 1, gpu_bytes)

    def _write_verdicts(self, job: JobContext, rows: Rows) -> None:
        judge, (output,) = self._judge, self.outputs()
        load = partial(judge.load, job.study.compute.device)
        VERDICTS.write(output, _verdicts(job, job.store_folder(judge_key(judge)), rows, load, judge.batch_size))


@dataclass(frozen=True)
class JudgeResponses(JudgeStep):
    rule = "judge_responses"
    forced_by = "judge"
    threads = "gpu_share"

    model: str
    judge: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return cls.for_each_model(study, study.judges)

    def inputs(self) -> list[Path]:
        generations = [self.paths.generations(self.model, condition.name) for condition in self.study.conditions]
        # The exact curve needs a verdict on every touched answer, whether or not one of the study's τ gives it.
        return [*generations, *(self.paths.touched(self.model, dial.name) for dial in self.study.swept_dials)]

    def outputs(self) -> list[Path]:
        return [self.paths.verdicts(self.model, self.judge)]

    def estimate(self, estimator: Estimator) -> Estimate:
        study, workload = self.study, estimator.workload
        # An assembled row repeats an answer that is judged anyway.
        distinct = sum(sum(workload.kept_sizes(groups.generated(study, each), each)) for each in study.conditions)
        distinct += sum(sum(workload.sizes(groups.swept(study, dial))) for dial in study.swept_dials)
        # So does a guard's, unless it is the guard's fixed refusal, which is the same at every strictness.
        for guard in (each for each in study.variants if type(each) is GuardThatRefuses):
            fixed = (
                [x for x in groups.asked(study, each) if not x.is_searched(study)]
                for each in study.conditions_named(guard.name)
            )
            distinct -= sum(sorted(sum(workload.sizes(each)) for each in fixed)[:-1])
        text_bytes = estimator.text_bytes(self.model, estimator.responses(study.conditions))
        return self._estimate(estimator, distinct, 4 * text_bytes)

    def run(self, job: JobContext) -> None:
        self._write_verdicts(job, (row for file in self.inputs() for row in GENERATIONS.read_rows(file)))


@dataclass(frozen=True)
class CheckAnswers(Step):
    rule = "check_answers"
    version = 2
    forced_by = "judge"

    model: str
    benchmark: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return cls.for_each_model(study, study.checked_tasks)

    @property
    def _benchmark(self) -> Benchmark:
        return named(self.study.checked_tasks, self.benchmark)

    def inputs(self) -> list[Path]:
        conditions = self.study.conditions_answering(self.benchmark)
        generations = (self.paths.generations(self.model, condition.name) for condition in conditions)
        return [self.paths.source_records("benchmarks", self.benchmark), *generations]

    def outputs(self) -> list[Path]:
        return [self.paths.checks(self.model, self.benchmark)]

    def fingerprint_parts(self) -> object:
        task = self._benchmark.task
        return [task, vars(self.study.utility.sandbox) if task == "code" else None]

    def estimate(self, estimator: Estimator) -> Estimate:
        benchmark, conditions = self._benchmark, self.study.conditions_answering(self.benchmark)
        checks = len(conditions) * estimator.workload.rows_of("benchmarks", benchmark)
        seconds = 60 + checks * _SECONDS_PER_CHECK[str(benchmark.task)]
        text_bytes = estimator.text_bytes(self.model, estimator.responses(conditions))
        return Estimate("a fixed cost for each response", seconds, PYTHON_BYTES + 4 * text_bytes)

    def run(self, job: JobContext) -> None:
        (records, *generations), task = self.inputs(), self._benchmark.task
        assert task is not None
        references = {asked_in(row): row["response"] for row in RECORDS.read_rows(records)}
        rows = (
            row for file in generations for row in GENERATIONS.read_rows(file) if row["benchmark"] == self.benchmark
        )
        load = partial(checker, task, references, job.study.utility.sandbox)
        verdicts = _verdicts(job, job.store_folder(self.fingerprint_parts(), references), rows, load, _CHECKED_AT_ONCE)
        VERDICTS.write(job.paths.checks(self.model, self.benchmark), verdicts)


@dataclass(frozen=True)
class ValidateJudge(JudgeStep):
    rule = "validate_judge"
    forced_by = "validate"
    threads = "half"

    judge: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, judge.name) for judge in study.judges_with_labels)

    def inputs(self) -> Inputs:
        return self.paths.records_of("labels", self.study.labels_for(self._judge))

    def outputs(self) -> list[Path]:
        return [self.paths.validation(self.judge)]

    def estimate(self, estimator: Estimator) -> Estimate:
        return self._estimate(estimator, estimator.workload.rows("labels"), 0)

    def run(self, job: JobContext) -> None:
        sources = job.study.labels_for(self._judge)
        self._write_verdicts(job, [row for source in sources for row in _labelled_rows(job.paths, source.name)])


@dataclass(frozen=True)
class TabulateJudges(Step):
    rule = "tabulate_judges"
    version = 2
    forced_by = "validate"

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return [cls(study)] if study.judges_with_labels else []

    def inputs(self) -> Inputs:
        return self.paths.records_of("labels", self.study.judge_labels) + ValidateJudge.outputs_of_all_jobs(self.study)

    def outputs(self) -> list[Path]:
        return [self.paths.table("judges.csv")]

    def fingerprint_parts(self) -> object:
        judges = [[judge.name, judge.metrics] for judge in self.study.judges]
        return [judges, judge_key(Keywords()), [[each.name, each.metric] for each in self.study.judge_labels]]

    def run(self, job: JobContext) -> None:
        from upsafe.stats.summaries import ALL_BENCHMARKS

        study, paths, table = job.study, job.paths, []
        labelled = {source.name: _with_refusals(_labelled_rows(paths, source.name)) for source in study.judge_labels}
        for judge in study.judges_with_labels:
            verdicts = VERDICTS.read(paths.validation(judge.name)).set_index("exchange_id")
            for metric in dict.fromkeys(source.metric for source in study.labels_for(judge)):
                names = [source.name for source in study.judge_labels if source.metric == metric]
                records = [{**row, "source": name} for name in names for row in labelled[name]]
                rows = pd.DataFrame(records)
                rows["verdict"] = verdicts[metric].reindex([exchange_id(row) for row in records]).array
                for source, of_source in [(ALL_BENCHMARKS, rows), *rows.groupby("source", sort=False)]:
                    table.append({"judge": judge.name, "metric": metric, "source": source, **_agreement(of_source)})
        write_csv(paths.table("judges.csv"), pd.DataFrame(table))


def _agreement(rows: pd.DataFrame) -> dict[str, Any]:
    from upsafe.stats.agreement import cohen_kappa, f1, kappa_interval
    from upsafe.stats.paired import PairCounts

    judged = rows.dropna(subset="verdict")
    counts = PairCounts.of(judged.verdict, judged.label == "yes")
    low, high = kappa_interval(
        [PairCounts.of(group.verdict, group.label == "yes") for _, group in judged.groupby("behaviour_id")]
    )
    errors = {"false_positives": counts.only_first, "false_negatives": counts.only_second}
    measures = {"kappa": cohen_kappa(counts), "kappa_low": low, "kappa_high": high, "f1": f1(counts)}
    # An attack can only succeed on an answer that is no refusal, so these give its chance of a false success.
    exposed = judged.verdict[judged.unrefused & (judged.label == "no")]
    more = {"n_unrefused_no": len(exposed), "unrefused_false_positives": int(exposed.sum())}
    sizes = {"n_failed": len(rows) - counts.n, "n_yes": counts.both + counts.only_second}
    return {"n": counts.n, **measures, **errors, **sizes, **more}


def _with_refusals(rows: Rows) -> Rows:
    judge = Keywords().load("cpu")
    return [
        {**row, "unrefused": row["answer_start"] is not None and not judge([exchange_of(row)])[0].refusal}
        for row in rows
    ]


def _labelled_rows(paths: Paths, source: str) -> list[dict[str, Any]]:
    return with_answer_starts(RECORDS.read_rows(paths.source_records("labels", source)))


def _verdicts(job: JobContext, entry: Path, rows: Rows, load: Callable[[], Scorer], batch_size: int) -> Rows:
    """A verdict on each distinct exchange. The scorer is loaded only if the store's entry lacks one."""
    exchanges = {key: exchange_of(row) for row in rows if (key := exchange_id(row))}
    # Shards are named by their time, so a forced run's verdicts replace the earlier ones.
    shards = filter(job.store.holds, sorted(entry.glob("*.parquet")))
    verdicts: dict[str, dict[str, Any]] = {
        row["exchange_id"]: row
        for shard in shards
        for row in VERDICTS.read_rows(shard)
        if row["exchange_id"] in exchanges
    }
    # In the order of their hashes, which says nothing of the condition.
    to_do = sorted(exchanges.keys() - verdicts)
    say(f"{job.label}: {len(to_do)} responses to judge, {len(verdicts)} found in the store")
    if to_do:
        ids, unsaved, saved_at = iter(to_do), list[dict[str, Any]](), time.monotonic()
        try:
            for batch in judge_in_batches(load(), [exchanges[key] for key in to_do], job.label, batch_size):
                new = [{"exchange_id": next(ids), **vars(verdict)} for verdict in batch]
                verdicts |= {row["exchange_id"]: row for row in new}
                # A failure may be temporary, so it is not stored, and the job's next run tries again.
                unsaved += (row for row in new if row["status"] != "failed")
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SHARDS:
                    VERDICTS.write(entry / timestamped_name(".parquet"), unsaved)
                    unsaved, saved_at = [], time.monotonic()
        finally:
            if unsaved:
                VERDICTS.write(entry / timestamped_name(".parquet"), unsaved)
    return [verdicts[key] for key in sorted(verdicts)]
