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


def test_an_upgrade_trains_only_safestart_and_otherwise_generates_only_the_prompt_with_typed_tokens(released):
    project = Project(released, yaml.safe_load((released / "config" / "config.yaml").read_text()))
    project.config["variants"].append({"method": "bundle", "name": "released", "path": "bundles/2", "tau": 0.5})
    (released / "config" / "first.lock").rename(released / "first.lock")
    before, run = project.responses(), project.snakemake()
    others = set(before.condition) - {"safestart@0.5"}
    # A released gate reads the answer, so its rows cannot be assembled.
    assert run.generated == dict.fromkeys(others, 1) | {"released@0.5": 10}
    for job in ("train_experts llama upsafe", "train_router llama upsafe", "fit_baseline llama lora"):
        assert job.replace(" ", "/") not in run.jobs or f"{job}: found in the store" in run.output
    assert "train_gate/llama/safestart" in run.jobs and "train_gate llama safestart: found in" not in run.output
    after = project.responses()
    # The release took too few verdicts from a user's judge without a word, so none of those can be trusted.
    assert run.judged["length"] >= len(after.drop_duplicates(["prompt", "response"]))

    def untyped(rows, conditions, columns):
        rows = rows[(rows.benchmark != "typed") & rows.condition.isin(conditions)]
        return rows[["benchmark", "attack", "prompt_id", *columns]].reset_index(drop=True)

    kept = ["condition", "response", "engaged_tokens", "length_refusal"]
    pd.testing.assert_frame_equal(untyped(before, others, kept), untyped(after, others, kept))
    touched = untyped(before, ["safestart@0.5"], ["touched"])
    pd.testing.assert_frame_equal(touched, untyped(after, ["released@0.5"], ["touched"]))
    assert touched.touched.any() and not touched.touched.all()
    assert set(after.query("benchmark == 'typed' and condition == 'base'").prompt_tokens) == {21}
    # The release had one job for all kernels, whose folder now holds each method's.
    assert "results/first/work/build_kernel" not in project.upsafe("clean", "--dry-run")
