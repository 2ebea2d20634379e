import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
from here import DEVICE, needs_gpu

from upsafe.kernels import build as building
from upsafe.kernels import tiles
from upsafe.kernels.build import build, in_a_process
from upsafe.kernels.launch import MISS
from upsafe.kernels.shape import CACHE_VARIABLE, ExpertShape

QWEN_7B = ExpertShape(3584, 18944, 4, 2, 16, "bfloat16")
# The most that one program may have on an RTX A6000.
SHARED_BYTES = 99 * 1024
ARCHITECTURE = "sm_{}{}".format(*torch.cuda.get_device_capability()) if DEVICE == "cuda" else "sm_86"
# With no GPU the launches are real up to the driver. The sizes are not those that the build compiled with.
JOB = """
import contextlib, sys, torch
from upsafe.kernels import launch
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.checks import TrialLayer
from upsafe.kernels.checks import random_weights

architecture, device, shape = sys.argv[1], sys.argv[2], ExpertShape(*eval(sys.argv[3]))
if device == "cpu":
    import triton
    triton.runtime.driver.set_active(launch._AbsentDriver(architecture))
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *given, warmup, **named: run(*given, warmup=True, **named)
for is_fused in (True, False):
    layer = TrialLayer(random_weights(shape, device), shape.top_k, sys.argv[4], 64, is_fused=is_fused)
    for n_tokens in (1, 16, 33, 64):
        layer(layer.random_tokens(n_tokens))
"""


@pytest.mark.parametrize("architecture", ["sm_86", pytest.param("sm_90", marks=pytest.mark.thorough)])
def test_every_kernel_compiles_with_no_spill_and_within_an_a6000s_shared_memory(architecture):
    shapes = [replace(QWEN_7B, rank=rank, dtype=dtype) for rank in (16, None) for dtype in ("bfloat16", "float32")]
    shapes += [replace(QWEN_7B, rank=4, dtype="float16"), replace(QWEN_7B, rank=64)]
    calls = [
        ("build.compile_experts", {"architecture": architecture, "shape": shape, "gate": gate, "tiles": default})
        for shape in shapes
        for gate, load in (("safestart", "few"), ("equation", "many"))
        for default in tiles.candidates(shape, load)[:1]
    ]
    kernels = [kernel for compiled in in_a_process(calls) for kernel in compiled]
    assert len({kernel["name"] for kernel in kernels}) == 10
    for kernel in kernels:
        assert kernel["stack_bytes"] == 0 and kernel["shared_bytes"] <= SHARED_BYTES, kernel


def job_log(shape, gate):
    command = [sys.executable, "-c", JOB, ARCHITECTURE, DEVICE, repr(tuple(asdict(shape).values())), gate]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


@pytest.mark.thorough
def test_another_process_hits_the_cache_and_a_miss_is_logged(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    # Where vLLM would point Triton.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "other"))
    low_rank, full = (replace(QWEN_7B, hidden=320, inner=528, rank=rank) for rank in (16, None))
    manifest = build(ARCHITECTURE, [(low_rank, "safestart"), (full, "equation")], DEVICE)
    assert {layer["checked_in"] for layer in manifest["layers"]} == {"bfloat16" if DEVICE == "cuda" else "float16"}
    assert len(manifest["variants"]) == 3 and len(manifest["layers"]) == 4
    assert MISS not in job_log(low_rank, "safestart") + job_log(full, "released")
    assert f"mix_kernel {MISS}" in job_log(replace(low_rank, rank=12), "safestart")
    assert not list((tmp_path / "other").rglob("*.cubin"))


def test_a_choice_of_tiles_is_kept_for_its_card_and_shape_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one card")
    defaults, last, tuned = (
        tiles.chosen(QWEN_7B),
        {load: tiles.candidates(QWEN_7B, load)[-1] for load in tiles.LOADS},
        [],
    )

    def tuning(calls, **_):
        tuned.append(len(calls))
        return json.loads(json.dumps([asdict(last[arguments["load"]]) for _, arguments in calls]))

    monkeypatch.setattr(building, "in_a_process", tuning)
    for is_kept in (os.path.isfile, os.path.isfile, lambda _: False):
        building._tune([QWEN_7B], is_kept)
    assert tuned == [2, 0, 2]
    assert tiles.chosen(QWEN_7B) == last != defaults == tiles.chosen(replace(QWEN_7B, inner=9472))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
    assert tiles.tiles_for(QWEN_7B, 1) == defaults["few"]
    assert "no tiles were chosen" in capsys.readouterr().err


@needs_gpu
def test_a_build_on_a_gpu_tunes_and_checks_a_7b_models_layers(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    manifest = build(ARCHITECTURE, [(QWEN_7B, "safestart"), (replace(QWEN_7B, rank=None), "equation")], "cuda")
    assert manifest["checked_on"] == torch.cuda.get_device_name()
    assert len(list((tmp_path / "tiles").iterdir())) == 2
