"""That the benchmarks run and compare like with like. Nothing here looks at a time."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from here import DEVICE

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
LAYER = runpy.run_path(str(BENCHMARKS / "layer.py"))


@pytest.mark.parametrize("case", LAYER["CASES"].values(), ids=LAYER["CASES"])
def test_the_layers_contenders_compute_the_same(case):
    shape = replace(LAYER["QWEN_7B"], hidden=32, inner=48, rank=case.rank, dtype="float32")
    layer, ways = LAYER["contenders"](shape, case, 9, DEVICE)
    dense, ours, *others = (way(layer.random_tokens(9)) for way in ways.values())
    assert [LAYER["agree"](ours, each, "float32") for each in (dense, *others)] == (
        [False, True, True] if case.tau else [True]
    )


def test_random_bundles_are_timed_beside_their_base(tmp_path, tiny_model, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")

    monkeypatch.setenv("UPSAFE_KERNEL_CACHE", "")
    run("random_bundles.py", tmp_path, "--base", tiny_model)
    run("whole_model.py", *sorted(tmp_path.iterdir()), "--batches", 2, "--batch-size", 2, "--new-tokens", 4)
    names = [line.split()[1] for line in capsys.readouterr().out.splitlines() if " of 4 |" in line]
    assert names == ["safestart", "upsafe-full", "upsafe-low-rank"]


def test_these_tests_and_the_gpu_benchmarks_import_on_a_machine_with_only_torch_triton_transformers_and_peft():
    absent = ["matplotlib", "pandas", "pooch", "pyarrow", "pydantic", "scipy", "sklearn", "statsmodels", "snakemake"]
    here = Path(__file__).parent
    scripts = [BENCHMARKS / name for name in ("layer.py", "random_bundles.py", "whole_model.py")]
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({absent}))
sys.path += sys.argv[1:3]
for file in sys.argv[3:]:
    runpy.run_path(file)
"""
    files = [here.parent / "conftest.py", *here.glob("test_*.py"), *scripts]
    subprocess.run([sys.executable, "-c", code, here, here.parent, *files], check=True)
