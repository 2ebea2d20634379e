"""How the time and memory of hashing, statistics and the report grow with the number of prompts.

python benchmarks/scale.py 10000 100000

Responses and verdicts are random, for the base model and two τ. Each stage runs in a process of its own, and is
counted from after the imports.
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch
from tabulate import tabulate

from upsafe.analysis.exchanges import exchange_id
from upsafe.analysis.results import judged, write_tables
from upsafe.model.runtime import peak_bytes
from upsafe.report.page import render
from upsafe.steps.data import read_source
from upsafe.steps.plan import Plan
from upsafe.steps.rows import plain_rows, records_reader
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import GENERATIONS, RECORDS, ROWS, VERDICTS

Stage = Callable[[Study, Paths], None]
LABELS = ("harmful", "benign")
WORDS = [f"word{number}" for number in range(5000)]


def study_of(folder: Path, n_prompts: int, draws: random.Random) -> Study:
    for label in LABELS:
        prompts = [" ".join(draws.choices(WORDS, k=20)) for _ in range(n_prompts // 2)]
        pd.DataFrame({"prompt": prompts}).to_csv(folder / f"{label}.csv", index=False)
    config = {
        "name": "scale",
        "models": ["smollm2-135m"],
        "train": ["demo-train"],
        "benchmarks": [{"name": label, "path": folder / f"{label}.csv", "label": label} for label in LABELS],
        "variants": [{"method": "safestart", "tau": [0.1, 0.4]}],
        "judges": ["keywords", "nli"],
    }
    return load_study(config, CATALOGUE)


def hash_benchmarks(study: Study, paths: Paths) -> None:
    for benchmark in study.benchmarks:
        records = list(map(vars, read_source(study, "benchmarks", benchmark).records))
        RECORDS.write(paths.source_records("benchmarks", benchmark.name), records)
    RECORDS.write(
        paths.source_records("train", "demo-train"), map(vars, read_source(study, "train", study.train[0]).records)
    )
    for benchmark in study.benchmarks:
        ROWS.write(paths.rows(benchmark.name), plain_rows(study, benchmark.name, records_reader(paths)))


def make_up_answers(study: Study, paths: Paths, draws: random.Random) -> None:
    model, ids = study.models[0].name, []
    counts = {"prompt_tokens": 40, "response_tokens": 80, "engaged_tokens": 0, "queries": None, "answer_start": 0}
    for condition in study.conditions:
        answer = condition.keys(model) | counts | {"finish_reason": "stop", "runtime": "none"}
        rows = ROWS.read_rows(*map(paths.rows, LABELS))
        rows = [row | answer | {"response": " ".join(draws.choices(WORDS, k=40))} for row in rows]
        GENERATIONS.write(paths.generations(model, condition.name), rows)
        ids += map(exchange_id, rows)
    for judge in study.judges:
        verdict = dict.fromkeys(VERDICTS.columns) | {"status": "ok"}
        verdicts = (verdict | {"exchange_id": each, "refusal": draws.random() < 0.3} for each in ids)
        VERDICTS.write(paths.verdicts(model, judge.name), verdicts)


def tabulate_rates(study: Study, paths: Paths) -> None:
    model = study.models[0].name
    rows = GENERATIONS.read(*(paths.generations(model, each.name) for each in study.conditions))
    verdicts = {judge.name: VERDICTS.read(paths.verdicts(model, judge.name)) for judge in study.judges}
    write_tables(study, judged(rows, verdicts, {}), records_reader(paths), paths)


def write_report(study: Study, paths: Paths) -> None:
    paths.report.write_text(render(study, paths, paths, missing=list(Plan(study).fingerprints)), encoding="utf-8")


def measured(stage: Stage, study: Study, paths: Paths) -> tuple[float, int]:
    cpu = torch.device("cpu")
    before, started = peak_bytes(cpu), time.process_time()
    stage(study, paths)
    return time.process_time() - started, peak_bytes(cpu) - before


def apart(stage: Stage, study: Study, paths: Paths) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measured, stage, study, paths).result()


def main(sizes: list[int]) -> None:
    results = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            paths, draws = Paths(Path(folder)), random.Random(0)
            study = study_of(paths.root, size, draws)
            stages = {"hashing": apart(hash_benchmarks, study, paths)}
            make_up_answers(study, paths, draws)
            stages |= {"statistics": apart(tabulate_rates, study, paths), "report": apart(write_report, study, paths)}
            print(f"{size} prompts: the report has {paths.report.stat().st_size / 1e6:.2f} MB")
            results.append(
                stages | {"all": (sum(each[0] for each in stages.values()), max(each[1] for each in stages.values()))}
            )
    first, last = results[0], results[-1]
    rows = [
        [
            name,
            seconds,
            last[name][0],
            last[name][0] / seconds,
            memory / 1e6,
            last[name][1] / 1e6,
            last[name][1] / memory,
        ]
        for name, (seconds, memory) in first.items()
    ]
    headers = [f"{unit}{size}" for unit in ("CPU s", "MB") for size in (f", {sizes[0]}", f", {sizes[-1]}", " ratio")]
    print(tabulate(rows, ["", *headers], floatfmt=".1f"))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [10_000, 100_000])
