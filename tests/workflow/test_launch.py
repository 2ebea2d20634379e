import json
import os
import re
import shutil
import subprocess

import pytest
from project import BIN, ROOT

from upsafe.steps.plan import Plan
from upsafe.study.config import open_study


def the_error(project):
    run = project.snakemake(check=False)
    assert run.status != 0
    assert run.jobs == set()
    assert "Traceback" not in run.output
    (line,) = [line for line in run.output.splitlines() if "error" in line.lower()]
    return line


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"taus": [0]}, "study.yaml: variants.upsafe: unknown key 'taus'; did you mean 'tau'?"),
        ({"tau": [0, 1.2]}, "study.yaml: variants.upsafe.tau: input should be less than or equal to 1, got 1.2"),
        ({"layers": [4]}, "variants.upsafe.layers has 4, but llama has 0 to 3"),
    ],
)
def test_a_mistake_in_the_config_gives_one_line_before_any_job(fresh, change, message):
    fresh.config["variants"][0] |= change
    assert the_error(fresh) == f"upsafe: error: {message}"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train.csv", "prompt,label\nHi,harmful\n", "train.csv, line 2: there is no 'response'"),
        ("train.csv", "prompt,label\nHi,benign\n", "the sources give no prompt that is harmful"),
        ("benign.csv", "text\nHi\n", "benign.csv: no column 'prompt'"),
        ("benign.csv", "prompt\n\n", "benign.csv: the data set is empty"),
    ],
)
def test_a_mistake_in_the_data_gives_one_line_before_any_job(fresh, file, content, message):
    (fresh.folder / file).write_text(content)
    assert message in the_error(fresh)


def test_a_wrong_hash_stops_the_run(fresh):
    fresh.config["benchmarks"][0]["sha256"] = "a" * 64
    assert re.search("harmful.csv has SHA-256 [0-9a-f]{64}, but a{64} is expected", the_error(fresh))


def test_a_judge_that_cannot_load_is_refused_before_training(fresh, tiny_model):
    fresh.config["judges"][1]["model"] = str(tiny_model)
    assert "no 'entailment' label" in the_error(fresh)


def test_another_architecture_is_refused_by_name(fresh, tiny_model):
    config = shutil.copytree(tiny_model, fresh.folder / "other") / "config.json"
    config.write_text(json.dumps({"model_type": "gpt2"}))
    fresh.config["models"][0]["path"] = "other"
    assert "architecture 'gpt2'" in the_error(fresh)


@pytest.mark.parametrize("flag", ["--dry-run", "--dag"])
@pytest.mark.parametrize("study", sorted({path.name for path in (ROOT / "config").glob("*.yaml")} - {"site.yaml"}))
def test_a_shipped_study_can_be_inspected_with_no_torch_and_no_download(tmp_path, study, flag):
    (tmp_path / "config").symlink_to(ROOT / "config")
    chosen = [] if study == "config.yaml" else ["--configfile", f"config/{study}"]
    command = [BIN / "snakemake", "-s", ROOT / "Snakefile", *chosen, flag]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", run.stderr, re.MULTILINE))
    assert "upsafe" in imported
    assert imported.isdisjoint({"torch", "triton", "transformers", "huggingface_hub", "pooch"})
    with_upsafe = dict.fromkeys(("config.yaml", "table.yaml", "quick.yaml", "demo.yaml", "cpu.yaml"), "train_router")
    training = (with_upsafe | {"cpu-tuning.yaml": "fit_baseline"}).get(study, "train_gate")
    rules = ("validate_judge",) if study == "judges.yaml" else (training, "build_kernel", "generate_responses")
    assert all(rule in run.stdout for rule in (*rules, "report"))
    assert not (tmp_path / "results").exists()


def test_the_slurm_profile_lists_the_whole_paper_study_on_a_machine_without_slurm(tmp_path):
    for name in ("Snakefile", "config", "profiles", "slurm", "workflow"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "bin").mkdir()
    for tool in ("bash", "which"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    environment = os.environ | {"PATH": str(tmp_path / "bin"), "PYTHONPROFILEIMPORTTIME": "1"}
    command = [BIN / "snakemake", "--profile", "slurm", "-n"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|transformers|huggingface_hub)$", run.stderr, re.MULTILINE)
    steps = Plan(study := open_study(ROOT / "config" / "config.yaml", None)).steps.values()
    assert re.search(rf"generate_responses +{len(study.models) * len(study.conditions)}\n", run.stdout)
    assert set(re.findall(r"gres=gpu:a6000:(\d)", run.stdout)) <= set("1234")
    assert run.stdout.count("gres=gpu:a6000:") == sum(step.needs_gpu for step in steps) > 250


def test_the_driver_chooses_jobs_only_when_one_has_ended_unless_a_rate_is_asked_for(fresh):
    run = fresh.snakemake("hash", "--verbose")
    assert 0 < run.output.count("Resources before job selection") <= len(run.jobs) + 2
    assert "rate limit reached" in fresh.snakemake("hash", "--forceall", "--max-jobs-per-timespan", "1/1s").output
