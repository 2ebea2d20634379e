import os
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
from here import DEVICE, needs_gpu, rule_of

from upsafe.errors import UserError
from upsafe.kernels import build as building
from upsafe.kernels import tiles
from upsafe.kernels.build import build, compile_experts, in_new_process
from upsafe.kernels.launch import MISS
from upsafe.kernels.shape import CACHE_VARIABLE, ExpertShape, source_digest

QWEN_7B = ExpertShape(3584, 18944, 4, 2, 16, "bfloat16")
# The most that one program may have on an RTX A6000.
SHARED_BYTES = 99 * 1024
ARCHITECTURE = "sm_{}{}".format(*torch.cuda.get_device_capability()) if DEVICE == "cuda" else "sm_86"
# With no GPU the launches are real up to the driver. The sizes are not those that the build compiled with.
JOB = """
import contextlib, sys, torch
from upsafe.kernels import launch
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.checks import TrialLayer, random_weights
from upsafe.kernels.router import router_class

architecture, device, shape = sys.argv[1], sys.argv[2], ExpertShape(*eval(sys.argv[3]))
if device == "cpu":
    import triton
    triton.runtime.driver.set_active(launch._AbsentDriver(architecture))
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *given, warmup, **named: run(*given, warmup=True, **named)
rule = router_class(sys.argv[4]).variants(shape.top_k)[sys.argv[5]]
for is_fused in (True, False):
    layer = TrialLayer(random_weights(shape, device), rule, 64, is_fused=is_fused)
    for n_tokens in (1, 16, 33, 64):
        layer(layer.random_tokens(n_tokens))
"""


@pytest.mark.parametrize("architecture", ["sm_86", pytest.param("sm_90", marks=pytest.mark.thorough)])
def test_every_kernel_compiles_with_no_spill_and_within_an_a6000s_shared_memory(architecture):
    shapes = [replace(QWEN_7B, rank=rank, dtype=dtype) for rank in (16, None) for dtype in ("bfloat16", "float32")]
    shapes += [replace(QWEN_7B, rank=4, dtype="float16"), replace(QWEN_7B, rank=64)]
    calls = [
        (compile_experts, architecture, shape, rule_of(gate), default)
        for shape in shapes
        for gate, load in (("safestart", "few"), ("equation", "many"))
        for default in tiles.candidates(shape, load)[:1]
    ]
    kernels = [kernel for compiled in in_new_process(calls) for kernel in compiled]
    assert len({kernel["name"] for kernel in kernels}) == 12
    for kernel in kernels:
        assert kernel["stack_bytes"] == 0 and kernel["shared_bytes"] <= SHARED_BYTES, kernel


def job_log(shape, gate):
    arguments = ARCHITECTURE, DEVICE, repr(tuple(asdict(shape).values())), rule_of(gate).method, gate
    command = [sys.executable, "-c", JOB, *arguments]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


@pytest.mark.thorough
def test_another_process_hits_the_cache_and_a_miss_is_logged(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    # Where vLLM would point Triton.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "other"))
    low_rank, full = (replace(QWEN_7B, hidden=320, inner=528, rank=rank) for rank in (16, None))
    for method, shape, gates in (("safestart", low_rank, ["safestart"]), ("upsafe", full, ["equation", "released"])):
        manifest = build(ARCHITECTURE, method, [shape], DEVICE)
        assert [layer["checked_in"] for layer in manifest["layers"]] == [
            "bfloat16" if DEVICE == "cuda" else "float16"
        ] * 2
        assert [variant["gate"] for variant in manifest["variants"]] == gates
    assert MISS not in job_log(low_rank, "safestart") + job_log(full, "released")
    assert f"mix_kernel {MISS}" in job_log(replace(low_rank, rank=12), "safestart")
    assert not list((tmp_path / "other").rglob("*.cubin"))


def test_a_choice_of_tiles_is_kept_for_its_gpu_and_shape_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one GPU")
    defaults, last, tuned = (
        tiles.chosen(QWEN_7B),
        {load: tiles.candidates(QWEN_7B, load)[-1] for load in tiles.LOADS},
        [],
    )

    def tuning(calls, **_):
        tuned[-1] += len(calls)
        return [last[load] for _, _, load, _ in calls]

    monkeypatch.setattr(building, "in_new_process", tuning)
    for is_kept in (os.path.isfile, os.path.isfile, lambda _: False):
        tuned.append(0)
        building._tune(QWEN_7B, is_kept)
    assert tuned == [2, 0, 2]
    assert tiles.chosen(QWEN_7B) == last != defaults == tiles.chosen(replace(QWEN_7B, inner=9472))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "another")
    assert tiles.tiles_for(QWEN_7B, 1) == defaults["few"]
    assert "no tiles were chosen" in capsys.readouterr().err


def test_a_choice_of_tiles_is_keyed_by_the_kernels_version_and_not_by_their_source(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one GPU")
    file, source = tiles.choice_file(QWEN_7B), source_digest("upsafe")
    monkeypatch.setattr("upsafe.kernels.shape.file_sha256", lambda _: "edited")
    assert source_digest("upsafe") != source and tiles.choice_file(QWEN_7B) == file
    monkeypatch.setattr(tiles, "KERNELS_VERSION", "raised")
    assert tiles.choice_file(QWEN_7B) != file


def test_a_build_process_that_dies_gives_a_one_line_error():
    with pytest.raises(UserError, match="the process that builds the kernels died"):
        in_new_process([(os._exit, 1)])


@needs_gpu
def test_a_build_on_a_gpu_tunes_and_checks_a_7b_models_layers(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    for method, shape in (("safestart", QWEN_7B), ("upsafe", replace(QWEN_7B, rank=None))):
        assert build(ARCHITECTURE, method, [shape], "cuda")["checked_on"] == torch.cuda.get_device_name()
    assert len(list((tmp_path / "tiles").glob("*.json"))) == 2
