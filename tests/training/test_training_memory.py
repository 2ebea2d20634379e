"""Saving memory changes no result, and the footprint tells how much is held."""

import random
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_runs import STAGES, training_run
from transformers import AutoConfig, AutoModelForCausalLM

from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.safestart.experts import RefusalGroup
from upsafe.dials.upsafe.dial import Upsafe
from upsafe.model.folder import load_model
from upsafe.model.runtime import Runtime
from upsafe.model.shape import Shape
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import Example
from upsafe.training.memory import LIMITS, Limits, tensor_bytes, training_footprint

QWEN_7B = Shape(28, 3584, 18944, 152064, 3584, 512)
LLAMA_8B = Shape(32, 4096, 14336, 128256, 4096, 1024)
QWEN_14B = Shape(48, 5120, 13824, 152064, 5120, 1024)
# With their published layers, and the GPUs that stage 1 may take.
PAPER = {
    "qwen-7b": (QWEN_7B, [15, 17, 18], 1),
    "r1-qwen-7b": (QWEN_7B, [13, 15, 16], 1),
    "llama-8b": (LLAMA_8B, [13, 17, 18], 1),
    "qwen-14b": (QWEN_14B, [23, 24, 26], 4),
}
TIGHT = Limits(pass_tokens=24, kept_bytes=0, logits=1000, expert_tokens=7)


def assert_same(got, expected):
    for row, expected_row in zip(got[1], expected[1], strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5)
    # A tenth of one step, since Adam magnifies the rounding of a gradient near 0.
    torch.testing.assert_close(got[0], expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_small_passes_that_compute_again_train_the_same_weights(tmp_path, tiny_model, stage, rank):
    plain = training_run(tiny_model, tmp_path, stage, rank=rank, scratch=None)
    frugal = replace(plain, limits=TIGHT, scratch=tmp_path / "scratch")
    assert_same(frugal.train(ProcessGroup(tiny.CPU)), plain.train(ProcessGroup(tiny.CPU)))


@pytest.mark.parametrize(
    ("architecture", "layers"), list(zip(tiny.DENSE, ([0, 3], [1], [2, 3], [3], [1, 2], [2]), strict=True))
)
def test_reusing_the_lower_layers_trains_the_same_weights_and_leaves_no_file(tmp_path, architecture, layers):
    run = training_run(tiny.save_model(tmp_path / "base", architecture), tmp_path, "experts", layers=layers)
    assert_same(run.train(ProcessGroup(tiny.CPU)), replace(run, scratch=None).train(ProcessGroup(tiny.CPU)))
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe"])
def test_a_sparse_base_trains_the_same_in_parts_and_from_its_lower_layers(tmp_path, architecture):
    frugal = training_run(tiny.save_model(tmp_path / "base", architecture), tmp_path, "experts", rank=2, limits=TIGHT)
    plain = replace(frugal, limits=LIMITS, scratch=None)
    assert_same(frugal.train(ProcessGroup(tiny.CPU)), plain.train(ProcessGroup(tiny.CPU)))


class PeakBytes(TorchDispatchMode):
    """Of all the tensors that an operation has touched and that are still alive."""

    def __init__(self):
        super().__init__()
        self.peak, self._now, self._seen = 0, 0, weakref.WeakSet()

    def count(self, tensors):
        for storage in (each.untyped_storage() for each in tensors if torch.is_tensor(each) and not each.is_meta):
            if storage not in self._seen:
                self._seen.add(storage)
                self._now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._now)

    def _free(self, size):
        self._now -= size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count(tree_leaves(result))
        return result


def measured_and_estimated(folder, monkeypatch, model, stage, tokens, scale=32):
    """With every width and token count divided by the scale, all that matters takes 1 / scale² of the memory."""
    shape, layers, _ = PAPER[model]
    config = AutoConfig.for_model(
        "llama",
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden // scale,
        intermediate_size=shape.intermediate // scale,
        vocab_size=shape.vocabulary // scale,
        num_attention_heads=shape.queries // shape.keys,
        num_key_value_heads=1,
        bos_token_id=None,
        eos_token_id=0,
    )
    tiny.save_tokenizer(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    length, draws, rows = tokens // scale, random.Random(0), 4 if tokens < LIMITS.pass_tokens else 1
    examples = [Example(draws.choices(range(config.vocab_size), k=length), 2, True) for _ in range(rows)]
    if stage == "safestart":
        engaged = [False] + [True] * (length - 2)
        examples = [RefusalGroup([0], [replace(each, tokens=each.tokens[1:], engaged=engaged)]) for each in examples]
    limits = Limits(
        pass_tokens=LIMITS.pass_tokens // scale,
        kept_bytes=LIMITS.kept_bytes // scale**2,
        logits=LIMITS.logits // scale**2,
        expert_tokens=LIMITS.expert_tokens // scale,
    )
    # Full experts peak with the moments of an earlier step, and the gradients of an earlier micro-batch.
    repeats = 2 if stage == "experts" else 1
    sizes = {"epochs": repeats, "batch_size": repeats * rows, "micro_batch_size": rows}
    runtime, peak = Runtime.choose("cpu", "bfloat16"), PeakBytes()
    run = training_run(folder, folder, stage, runtime, layers=layers, rank=1 if stage == "safestart" else None)
    schedule = run.stage.schedule.model_copy(update=sizes)
    run = replace(run, examples=repeats * examples, stage=replace(run.stage, schedule=schedule), limits=limits)
    loaded = [load_model(folder, runtime)]
    activations = run.activations(loaded[0])
    peak.count(loaded[0].parameters())
    monkeypatch.setattr("upsafe.training.run.load_model", lambda *_: loaded.pop())
    with peak:
        run.train(ProcessGroup(runtime))
    return peak.peak, tensor_bytes(activations, run.stage, length, rows, 1)


@pytest.mark.parametrize(
    ("model", "stage", "tokens"),
    [("r1-qwen-7b", "experts", 10240), ("llama-8b", "router", 1024), ("qwen-7b", "safestart", 10240)],
)
def test_the_footprint_is_close_to_the_peak_of_the_tensors_held(tmp_path, monkeypatch, model, stage, tokens):
    measured, estimated = measured_and_estimated(tmp_path, monkeypatch, model, stage, tokens)
    assert 0.995 * measured <= estimated <= 1.1 * measured


@pytest.mark.parametrize("tokens", [1024, 10240])
@pytest.mark.parametrize("model", PAPER)
def test_the_papers_jobs_fit_48_gb_gpus(model, tokens):
    shape, layers, gpus = PAPER[model]
    common = {"layers": layers, "n_experts": 4, "top_k": 2, "max_tokens": tokens}
    upsafe, safestart = Upsafe().gradient_stages(), SafeStart(stage1={"micro_batch_size": 4}).gradient_stages()
    for job in (
        {"stage": upsafe["train_experts"], "rank": None, "gpus": gpus},
        {"stage": upsafe["train_router"], "rank": None, "gpus": 1},
        {"stage": safestart["train_experts"], "rank": 16, "gpus": 1},
    ):
        assert training_footprint(shape, examples=1915, **common, **job).gpu_bytes < 44e9


def test_the_footprint_imports_no_torch():
    code = "import sys, upsafe.training.memory; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
