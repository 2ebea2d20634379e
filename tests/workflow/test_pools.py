"""Pooled batches, conditions that share a start of their model, and `upsafe rerun`."""

import re
import subprocess

import pandas as pd
import pytest
from project import BIN, Run, copied


@pytest.fixture(scope="module")
def pooled(tmp_path_factory, finished):
    project = copied(finished, tmp_path_factory.mktemp("pooled"))
    project.config["pool_size"] = 16
    project.config["benchmarks"].append({"name": "some", "path": "some.csv", "label": "benign", "conditions": "upsafe"})
    (project.folder / "some.csv").write_text("prompt\nName a tree.\n")
    project.first = project.snakemake()
    return project


def rerun(project, *arguments, status=0):
    before, command = project._logs(), [BIN / "upsafe", "rerun", "--configfile", "study.yaml", *arguments, "-c", "2"]
    run = subprocess.run(command, cwd=project.folder, env=project._variables(), capture_output=True, text=True)
    assert run.returncode == status, run.stderr
    return Run(status, run.stderr, {job for job, _ in project._logs() - before})


def test_pooling_changes_no_answer_and_a_dials_conditions_are_generated_in_one_job(pooled, finished):
    columns = ["condition", "benchmark", "prompt_id", "response", "engaged_tokens"]
    ours, theirs = (
        each.responses().query("benchmark != 'some'")[columns].sort_values(columns[:3], ignore_index=True)
        for each in (pooled, finished)
    )
    pd.testing.assert_frame_equal(ours, theirs)
    log = (pooled.results / "logs" / "generate_together" / "llama" / "upsafe@0.log").read_text()
    assert re.findall(r"(upsafe@\d): (\d+) rows to", log) == [("upsafe@0", "9"), ("upsafe@1", "9")]
    # One pool of two benchmarks, and the benchmark that not every condition answers.
    assert (
        len((pooled.results / "work" / "generate_responses" / "llama" / "base" / "uses.txt").read_text().split()) == 2
    )


@pytest.mark.parametrize(
    ("flags", "generated"),
    [
        (["--condition", "upsafe@1"], {"upsafe@0": 0, "upsafe@1": 9}),
        (["--benchmark", "some", "--model", "llama"], {"base": 1, "upsafe@0": 1, "upsafe@1": 1}),
    ],
)
def test_a_rerun_generates_what_it_names_and_nothing_else(pooled, tmp_path, flags, generated):
    run = rerun(copied(pooled, tmp_path), *flags)
    assert run.generated == generated
    assert not any(rule.startswith("train") for rule in run.rules) and not any(run.judged.values())


def test_a_rerun_of_a_judge_and_the_mistakes(pooled, tmp_path):
    project = copied(pooled, tmp_path)
    run = rerun(project, "--judge", "keywords")
    assert (run.generated, list(run.judged), run.judged["keywords"] > 9) == ({}, ["keywords"], True)
    assert "did you mean 'llama'" in rerun(project, "--model", "lama", status=1).output
    assert "say what to run again" in rerun(project, status=1).output
    forced = project.snakemake(
        "-f", "results/tiny/work/generate_responses/llama/upsafe@1/generations.parquet", check=False
    )
    assert "use `upsafe rerun --condition upsafe@1`" in forced.output


def test_forcing_the_rule_also_forces_the_conditions_that_share_a_job(pooled, tmp_path):
    run = copied(pooled, tmp_path).snakemake("-R", "generate_responses", "--dry-run")
    assert "generate_together" in run.output
