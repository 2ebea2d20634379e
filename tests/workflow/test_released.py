"""What the first release stored opens whole, and an upgrade computes only what a fix changes."""

import tarfile

import pandas as pd
import pytest
import yaml
from project import ROOT, Project

from upsafe.study.config import open_study
from upsafe.study.lock import Lock
from upsafe.study.site import load_site
from upsafe.tables import read_csv, responses_table


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "released" / "2765251.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path


def test_its_config_site_file_lock_file_and_tables_open(released):
    site = load_site(released / "config" / "site.yaml")
    study = open_study(file := released / "config" / "config.yaml", site)
    assert (site.gres, len(study.conditions)) == ("gpu:a6000", 6)
    assert Lock.beside(file, study).applied_to(study).benchmarks[1].sha256.startswith("84cef413")
    tables = released / "results" / "first" / "tables"
    assert len(responses_table(["keywords", "length"]).read(tables / "responses.parquet")) == 6 * 10
    assert len(read_csv(tables / "certified.csv")) == 6


def test_an_upgrade_trains_nothing_and_generates_only_the_prompt_with_typed_tokens(released):
    project = Project(released, yaml.safe_load((released / "config" / "config.yaml").read_text()))
    (released / "config" / "first.lock").rename(released / "first.lock")
    before, stored = project.responses(), set(project.store.glob("*/*"))
    run = project.snakemake()
    assert run.generated == dict.fromkeys(before.condition.unique(), 1)
    new = {entry.parent.name for entry in set(project.store.glob("*/*")) - stored}
    assert new - {"kernels"} == {"generate_responses", "judge_responses", "check_answers"}
    after = project.responses()
    # The release took too few verdicts from a user's judge without a word, so none of those can be trusted.
    assert run.judged["length"] == len(after.drop_duplicates(["prompt", "response"]))
    kept = ["condition", "benchmark", "attack", "prompt_id", "response", "engaged_tokens", "length_refusal"]
    pd.testing.assert_frame_equal(*(rows[rows.benchmark != "typed"][kept] for rows in (before, after)))
    assert set(after.query("benchmark == 'typed' and condition == 'base'").prompt_tokens) == {21}
    # The release had one job for all kernels, whose folder now holds each method's.
    assert "results/first/work/build_kernel" not in project.upsafe("clean", "--dry-run")
