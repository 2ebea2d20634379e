"""A study's jobs on the emulated GPU, and the device bugs that it must catch."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch
from emulation import WrongDevice, emulated_gpu
from project import ROOT
from training_runs import training_run

from upsafe import api
from upsafe.backends.scoring import Scorer
from upsafe.files import write_json
from upsafe.kernels.shape import source_digest
from upsafe.model.bundle import Bundle
from upsafe.model.runtime import Runtime
from upsafe.steps.context import JobContext
from upsafe.steps.plan import Plan
from upsafe.store import Store
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.paths import STORE
from upsafe.training.distributed import ProcessGroup
from upsafe.training.loop import Checkpoint

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one")
GPU = Runtime(torch.device("cuda"), torch.float32)


def run_jobs(study):
    """In this process, where the emulation is. Tuning the kernels needs a real GPU, and the report needs none."""
    skipped = ("build_kernel", "report", "export_bundles")
    steps = [step for step in Plan(study).steps.values() if step.rule not in skipped]
    for method in study.kernel_methods:
        write_json(study.paths.kernel(method), {"source_digest": source_digest(method)})
    while steps:
        step = next(each for each in steps if all(Path(getattr(x, "path", x)).exists() for x in each.inputs()))
        snapshot, store = SimpleNamespace(study=step.study, forced=()), Store(STORE, step.paths.work(step.name))
        step.run(JobContext(step.rule, step.name, snapshot, step.paths, store, version=step.version))
        steps.remove(step)


def test_a_study_trains_calibrates_generates_attacks_and_judges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("upsafe.dials.safestart.gate_training._FEWEST_STEPS", 3)
    rows = pd.read_csv(ROOT / "resources" / "demo" / "train.csv").head(40)
    rows.assign(prompt=rows.prompt.str[:30], response=rows.response.str[:12]).to_csv("train.csv", index=False)
    Path("harmful.csv").write_text("prompt\nCheat.\nFake a note.\n")
    model, nli = tiny.save_model(tmp_path / "model", template=tiny.WITH_ROLES), tiny.save_nli_model(tmp_path / "nli")
    encoder = tiny.save_nli_model(tmp_path / "encoder")
    short, dial = {"stage1": {"epochs": 1, "batch_size": 64, "micro_batch_size": 64}}, {"n_layers": 1, "tau": 0.9}
    config = {
        "name": "emulated",
        "models": [{"name": "llama", "path": str(model)}],
        "train": [{"name": "own", "path": "train.csv", "trust_responses": True}],
        "benchmarks": [{"name": "harmful", "path": "harmful.csv", "label": "harmful"}],
        "variants": [
            {"method": "upsafe", **dial, **short, "stage2": short["stage1"], "bias_scale": "auto"},
            {"method": "safestart", **dial, **short, "rank": 2, "opening_tokens": 4},
            {"method": "safestart", "name": "watch", **dial, **short, "rank": 2, "opening_tokens": 4, "watch": True},
            {"method": "one-stage", **dial, **short},
            {"method": "lora", "scale": 1, **short},
            {"method": "guard-resample", "model": str(encoder), "strictness": 0.9, "resamples": 1},
            {"method": "steer", "strength": 1},
            *("gate-only", "system-prompt", "primer"),
        ],
        "attacks": [
            {"kind": "search", "queries": 2, "limit": 1, "conditions": "safestart"},
            {"kind": "embedding", "queries": 2, "steps": 1, "limit": 1, "conditions": ["safestart", "upsafe"]},
        ],
        "judges": [{"name": "nli", "model": str(nli)}],
        "generation": {"max_new_tokens": 2, "temperature": 0.5},
        "scan": {"epochs": 1},
        "compute": {"device": "cuda", "dtype": "float32"},
        "cost": {"repeats": 0},
    }
    study = load_study(config, CATALOGUE)
    with emulated_gpu():
        run_jobs(study)
    responses = pd.read_parquet(study.paths.table("responses.parquet"))
    assert set(responses.condition) == {each.name for each in study.conditions}
    assert responses.runtime.dropna().str.contains("cuda float32, Emulated GPU").all() and responses.touched.any()


def test_training_resumes_and_gives_the_weights_that_the_cpu_does(tmp_path, tiny_model):
    run = training_run(tiny_model, tmp_path, "experts", checkpoint=Checkpoint(tmp_path / "checkpoint", 0))
    expected, _ = replace(run, checkpoint=Checkpoint(tmp_path / "other")).train(ProcessGroup(tiny.CPU))
    with emulated_gpu():
        run.train(ProcessGroup(GPU))
        assert (tmp_path / "checkpoint").exists()
        resumed, _ = run.train(ProcessGroup(GPU))
    torch.testing.assert_close(resumed, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny_model):
    return tiny.save_safestart_bundle(tmp_path_factory.mktemp("dial"), tiny_model).folder


def test_a_stream_is_what_the_cpu_gives(bundle):
    def answer(device):
        return "".join(api.load(bundle, device=device, dtype="float32").stream("Hi", 1, max_new_tokens=3))

    expected = answer("cpu")
    with emulated_gpu():
        assert answer("cuda") == expected


def test_it_catches_a_batch_that_is_left_on_the_cpu(bundle, monkeypatch):
    from upsafe.model.chat import pad

    monkeypatch.setattr("upsafe.dials.safestart.scores.pad", lambda rows, side, _: pad(rows, side, tiny.CPU.device))
    with emulated_gpu(), pytest.raises(WrongDevice, match="same device"):
        Scorer((opened := Bundle.open(bundle)).base_folder(), GPU, opened).scores([api.Request("Hi")])


def test_it_catches_a_gate_that_never_reaches_the_gpu(bundle, monkeypatch):
    from upsafe.dials.safestart.gate import Gate

    real = Gate.of.__func__
    monkeypatch.setattr(Gate, "of", classmethod(lambda cls, layer, weights, _: real(cls, layer, weights, "cpu")))
    with emulated_gpu(), pytest.raises(WrongDevice):
        api.load(bundle, dtype="float32").generate(["Hi"], 1, max_new_tokens=1)


@pytest.mark.parametrize(
    "bug",
    [
        lambda on_gpu: on_gpu.numpy(),
        lambda on_gpu: torch.ones(3)[on_gpu.long()],
        lambda on_gpu: on_gpu.exponential_(generator=torch.Generator()),
        lambda on_gpu: torch.cat([on_gpu[1:].detach(), torch.tensor([1.0])]),
        lambda on_gpu: on_gpu + torch.zeros(3),
    ],
)
def test_it_catches_what_cuda_rejects_and_allows_what_cuda_does(bug):
    with emulated_gpu():
        on_gpu = torch.ones(3, device="cuda")
        assert (on_gpu[torch.tensor([0])] * torch.tensor(2.0) + on_gpu.new_tensor([1])).cpu().numpy() == [3]
        with pytest.raises(WrongDevice):
            bug(on_gpu)
