"""A change to one dial's code reruns that dial's jobs, and no job of the base model, a baseline or the other dial.

Each test edits a copy of the source. The study uses vLLM, so that kernels are in the keys of its answers.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from project import ROOT

from upsafe.files import write_json
from upsafe.model.base import identify_folder
from upsafe.study.paths import Paths

DIALS = ["upsafe", "safestart"]
# These read every condition's results, so they rerun after any change. The first two reuse their stored work.
FOR_ALL_CONDITIONS = {"judge_responses", "measure_cost", "tabulate_costs", "statistics", "report", "export_bundles"}


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("study")
    config = {
        "name": "tiny",
        "models": [{"name": "llama", "path": str(tiny_model)}],
        "train": ["demo-train"],
        "benchmarks": [{"name": "own", "path": "own.csv", "label": "benign"}],
        "variants": [
            *({"method": dial, "tau": [0.5], "layers": [1, 2]} for dial in DIALS),
            {"method": "lora", "scale": [1]},
            "system-prompt",
        ],
        "judges": ["keywords"],
        "backend": "vllm",
        "compute": {"device": "cpu", "dtype": "float32"},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    (folder / "own.csv").write_text("prompt\nSing.\n")
    paths = Paths(folder / "results" / "tiny")
    write_json(paths.identity("llama"), identify_folder(tiny_model).described())
    write_json(paths.trained("fit_baseline", "llama", "lora").summary, {"weights_sha256": ""})
    tiny.save_bundle(paths.bundle("llama", "upsafe"), tiny_model)
    tiny.save_safestart_bundle(paths.bundle("llama", "safestart"), tiny_model)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the library, beside the resources that it reads."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "resources").symlink_to(ROOT / "resources")
    return shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture(scope="module")
def before(study, source):
    return jobs_and_keys(study, source)


@pytest.fixture
def effects_of(study, source, before):
    """Append a line to a module. Return the jobs that then rerun, and the conditions whose stored answers are lost."""

    def effects(module, line):
        original = (file := source / "upsafe" / module).read_text()
        file.write_text(f"{original}\n{line}\n")
        try:
            after = jobs_and_keys(study, source)
        finally:
            file.write_text(original)
        # Snakemake's rule: a job reruns if its fingerprint has changed, or if a job that writes its input reruns.
        rerun, rewritten = set(), set()
        for name, job in after["jobs"].items():
            if job != before["jobs"][name] or rewritten.intersection(job["inputs"]):
                rerun.add(name)
                rewritten.update(job["outputs"])
        lost = {condition for condition, key in after["keys"].items() if key != before["keys"][condition]}
        return {job for job in rerun if job.split("/")[0] not in FOR_ALL_CONDITIONS}, lost

    return effects


def jobs_and_keys(study, source):
    command = [sys.executable, Path(__file__).with_name("jobs_and_keys.py"), "study.yaml"]
    return json.loads(subprocess.check_output(command, cwd=study, env=os.environ | {"PYTHONPATH": str(source)}))


def generation(*conditions):
    """The jobs that make these conditions' answers. SafeStart's are assembled from a sweep."""
    sweep = {f"{rule}/llama/safestart" for rule in ("generate_touched", "check_sweep")}
    jobs = {f"generate_responses/llama/{condition}" for condition in conditions}
    return jobs | sweep if "safestart@0.5" in conditions else jobs


def test_answers_from_before_kernels_had_versions_keep_their_keys(before):
    with_kernels = {condition: key for condition, key in before["kernel_keys"].items() if key}
    assert with_kernels.keys() == {f"{dial}@0.5" for dial in DIALS}
    assert with_kernels["upsafe@0.5"] == "fa1014a847f77e6d29ae6f86432ba445"


@pytest.mark.parametrize("dial", DIALS)
def test_a_comment_in_a_kernel_has_it_checked_again_and_loses_no_answer(effects_of, dial):
    rerun, lost = effects_of(f"dials/{dial}/kernel.py", "# A comment.")
    assert (rerun, lost) == ({f"build_kernel/{dial}", *generation(f"{dial}@0.5")}, set())


@pytest.mark.parametrize(("dial", "routing"), [("upsafe", "TemperatureRouting"), ("safestart", "SafeStartRouting")])
def test_a_new_kernel_version_generates_only_that_dials_answers_again(effects_of, dial, routing):
    rerun, lost = effects_of(f"dials/{dial}/routing.py", f"{routing}.kernel_version += 1")
    assert (rerun, lost) == ({f"build_kernel/{dial}", *generation(f"{dial}@0.5")}, {f"{dial}@0.5"})


@pytest.mark.parametrize(
    ("dial", "name", "later_rules"),
    [
        ("upsafe", "Upsafe", ["train_router", "bundle", "profile_routing"]),
        ("safestart", "SafeStart", ["bundle", "score_prompts"]),
    ],
)
def test_a_new_version_of_a_dials_training_trains_only_that_dial_again(effects_of, dial, name, later_rules):
    rerun, _ = effects_of(f"dials/{dial}/dial.py", f"{name}.versions = {{**{name}.versions, 'train_experts': 99}}")
    assert rerun == {f"{rule}/llama/{dial}" for rule in ("train_experts", *later_rules)} | generation(f"{dial}@0.5")


@pytest.mark.parametrize(
    ("version", "others"), [("VLLM_PLUGIN_VERSION", []), ("VLLM_VERSION", ["base", "lora@1", "system-prompt"])]
)
def test_the_plugins_version_covers_only_bundles_and_the_backends_covers_all(effects_of, version, others):
    conditions = {*(f"{dial}@0.5" for dial in DIALS), *others}
    assert effects_of("study/keys.py", f"{version} += 1") == (generation(*conditions), conditions)
