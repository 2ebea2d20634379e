"""A third dial, written in one file outside the library, goes through the whole workflow."""

import json
import shutil

import pytest
from project import ROOT, copied

from upsafe.errors import UserError
from upsafe.study.config import CATALOGUE, load_study

DIAL = {
    "method": "toy_dial.py:Blend",
    "tau": [0, 0.5, 1],
    "layers": [1, 2],
    "stage1": {"epochs": 4, "learning_rate": 0.05, "batch_size": 8, "micro_batch_size": 8},
}


@pytest.fixture(scope="module")
def blended(tmp_path_factory, unstarted):
    project = copied(unstarted, tmp_path_factory.mktemp("blended"))
    shutil.copy(ROOT / "tests" / "toy_dial.py", project.folder)
    search = {"kind": "search", "queries": 2, "limit": 1, "conditions": ["blend@1"], "follow_router": True}
    project.config |= {"variants": [DIAL], "judges": ["keywords"], "attacks": [search]}
    project.run = project.snakemake()
    return project


def test_it_runs_the_rules_that_it_names_and_builds_no_kernel(blended):
    assert {"train_experts", "bundle", "follow_router"} <= blended.run.rules
    unused = {"train_router", "train_gate", "calibrate", "profile_routing", "build_kernel"}
    assert not blended.run.rules & unused
    assert blended.snakemake().jobs == set()


def test_its_answers_differ_by_tau(blended):
    rows = blended.responses().query("attack == 'none'").dropna(subset="response")
    answers = {condition: tuple(own.response) for condition, own in rows.groupby("condition")}
    assert answers["blend@0"] == answers["base"]
    assert len({answers[condition] for condition in ("blend@0", "blend@0.5", "blend@1")}) == 3
    engaged = rows.groupby("condition").engaged_tokens.min()
    assert engaged["blend@0"] == 0 < engaged["blend@1"]


def test_it_is_reported_and_exported(blended):
    assert "blend@0.5" in (blended.results / "report.html").read_text()
    export = blended.results / "export" / "llama" / "blend"
    assert json.loads((export / "bundle.json").read_text())["method"] == "blend"
    assert "| Benchmark | base | blend@0 | blend@0.5 | blend@1 |" in (export / "README.md").read_text()


def test_an_edit_to_its_file_trains_it_again_and_leaves_the_base_model_alone(blended, tmp_path):
    project = copied(blended, tmp_path)
    with (project.folder / "toy_dial.py").open("a") as file:
        file.write("# An edit.\n")
    run = project.snakemake("--", "generate")
    assert "train_experts" in run.rules and "train_experts llama blend: found in the store" not in run.output
    assert run.generated.keys() == {"blend@0", "blend@0.5", "blend@1"}
    assert run.generated["blend@0.5"] == 8


def test_vllm_is_refused_before_any_job(blended, monkeypatch):
    monkeypatch.chdir(blended.folder)
    with pytest.raises(UserError, match="blend: a dial without a Triton kernel needs `backend: transformers`"):
        load_study(blended.config | {"backend": "vllm"}, CATALOGUE)
