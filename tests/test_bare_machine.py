"""What `make measure-gpu` runs, as far as a CPU can, with no library but the five that a bare GPU machine has."""

import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tiny
from packaging.requirements import Requirement
from project import ROOT

CONTENDERS = """
import layer
for case in layer.CASES.values():
    trial, ways = layer.contenders(layer.ExpertShape(48, 80, 4, 2, case.rank, "float32"), case, 8, "cpu")
    tokens = trial.random_tokens(8)
    dense, ours, *others = (way(tokens) for way in ways.values())
    print(all(layer.agree(ours, each, "float32") for each in others or [dense]), layer.agree(ours, dense, "float32"))
"""


def with_requirements(names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        if str(wanted := waiting.pop()) not in found:
            found[str(wanted)] = installed = distribution(wanted.name)
            waiting += (
                each
                for each in map(Requirement, installed.requires or ())
                if not each.marker or any(each.marker.evaluate({"extra": x}) for x in wanted.extras or [""])
            )
    return found.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    site = tmp_path_factory.mktemp("site-packages")
    installed = with_requirements(["torch", "triton", "transformers", "peft", "pytest"])
    for path in {Path(each.locate_file(file.parts[0])) for each in installed for file in each.files}:
        # Only some releases of transformers bring pydantic along.
        if not path.name.startswith(("..", "__pycache__", "pydantic")):
            (site / path.name).symlink_to(path)
    assert not (site / "pandas").exists()
    variables = {"PYTHONPATH": f"{ROOT}/src:{ROOT}/benchmarks:{site}", "TRITON_INTERPRET": "1"}

    def run(*arguments):
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


def test_the_kernels_tests_are_collected(python):
    assert "tests collected" in python("-m", "pytest", "tests/kernels", "--collect-only", "-q")


def test_the_layers_contenders_agree_and_differ_from_the_dense_layer_where_the_experts_act(python):
    assert python("-c", CONTENDERS).splitlines() == ["True True"] * 2 + ["True False"] * 2


def test_random_bundles_are_written_and_timed(python, tmp_path):
    # As the benchmark's own random model, it has no tokenizer.
    for file in tiny.save_model(base := tmp_path / "base", "qwen2").glob("tokenizer*"):
        file.unlink()
    python("benchmarks/random_bundles.py", tmp_path, "--base", base)
    bundles = [tmp_path / name for name in ("safestart", "upsafe-low-rank", "upsafe-full")]
    table = python("benchmarks/whole_model.py", *bundles, "--batches", "6", "--new-tokens", "2", "--distinct", "8")
    assert all(f"| {each.name} | 8 | " in table for each in bundles)
