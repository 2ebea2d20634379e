"""What can be checked of the cluster without Slurm. `make test-slurm` has the rest."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from upsafe.errors import UserError
from upsafe.model.folder import read_config
from upsafe.model.shape import Shape
from upsafe.run.forecast import Forecast
from upsafe.slurm import checks
from upsafe.slurm.environments import write_job_python
from upsafe.slurm.queue import StateTracker
from upsafe.slurm.requests import SlurmRequest
from upsafe.steps.estimates import Estimate
from upsafe.steps.plan import Plan
from upsafe.study.config import PROJECT, open_study
from upsafe.study.site import Site, activate, load_site
from upsafe.study.snapshot import JobRecord
from upsafe.tables import SCAN


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def paper():
    return Plan(open_study(PROJECT / "config" / "config.yaml", None))


def site_of(text):
    Path("config").mkdir(exist_ok=True)
    (path := Path("config", "site.yaml")).write_text(text)
    return load_site(path)


def test_the_shipped_site_file_has_the_defaults():
    assert load_site(PROJECT / "config" / "site.yaml") == load_site(Path("absent.yaml")) == Site()


def test_a_site_file_may_be_typed_loosely(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    site = site_of("\ufeffaccount: 12345\r\nqos:\r\nstorage: $SCRATCH/me\r\nmodules: gcc/12 cuda\r\ngres: gpu:6000\r\n")
    assert (site.account, site.qos, site.storage, site.modules) == ("12345", None, tmp_path / "me", ("gcc/12", "cuda"))


def test_each_mistake_in_it_is_named():
    with pytest.raises(UserError) as error:
        site_of("gres: gpu:a6000:1\nstorage: $NO_SUCH_VARIABLE/x\nmax_jobs: 0\naccount: --wrap")
    assert [message.split(": ")[1] for message in error.value.args] == ["account", "gres", "storage", "max_jobs"]
    with pytest.raises(UserError, match="unknown key 'partition'; did you mean"):
        site_of("partition:")


def test_an_account_with_a_leading_zero_is_not_read_as_an_octal_number():
    assert site_of("account: 0123").account == "0123"


def test_the_hubs_token_is_still_found_after_the_caches_have_moved(monkeypatch, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
    monkeypatch.setattr(os, "environ", kept | {"HOME": str(tmp_path)})
    site_of("storage: big")
    activate()
    code = "from huggingface_hub import constants as c; print(c.HF_TOKEN_PATH, c.HF_HUB_CACHE)"
    token, cache = subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True).split()
    assert (token, cache) == (f"{tmp_path}/.cache/huggingface/token", f"{tmp_path}/big/caches/huggingface/hub")
    assert Path("results").resolve() == tmp_path / "big" / "results"


def test_results_that_lie_elsewhere_and_a_full_disk_are_problems(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "big").mkdir()
    job = {"job": Estimate("", disk_bytes=1e15, scratch_bytes=1e15)}
    misplaced, full = checks.storage_problems(Site(storage="big"), job, 1e15)
    assert f"move what it holds to {tmp_path}/big/results" in misplaced
    assert "needs 3000000 GB" in full
    assert list(checks.storage_problems(Site(), {}, 0)) == []


def test_sinfo_is_read_as_larger_clusters_write_it(monkeypatch):
    lines = ["cpu*|2-00:00:00|(null)|(null)", "gpu|30:00|gpu:a6000:8(S:0,1),shard:16|ampere", "big|infinite|gpu:4|h100"]
    monkeypatch.setattr(checks, "slurm", lambda *command: lines if command[0] == "sinfo" else [])

    def problems(**site):
        return list(checks.slurm_problems(Site(**site), {"job": Estimate("", gpus=1)}))

    assert problems() == ["config/site.yaml: gpu_partition: cpu has no gpu:a6000, which is in gpu"]
    assert problems(gpu_partition="gpu") == ["config/site.yaml: max_hours is 24, but gpu allows 0.5 hours"]
    assert problems(gpu_partition="gpu", max_hours=0.5) == problems(gpu_partition="big", gres="gpu") == []


def test_every_end_of_a_job_is_one_that_the_driver_knows():
    tracker = StateTracker()
    first = tracker.settle({"1": "RUNNING", "2": "PREEMPTED", "3": "PREEMPTED", "4": "CANCELLED by 1000"})
    assert first == {"1": "RUNNING", "2": "PREEMPTED", "3": "PREEMPTED", "4": "CANCELLED"}
    second = tracker.settle({"2": "PENDING", "3": "PREEMPTED", "4": "CANCELLED"})
    assert second == {"1": "FAILED", "2": "PENDING", "3": "FAILED", "4": "CANCELLED"}


@settings(derandomize=True)
@given(st.floats(1, 1e7), st.floats(1e9, 1e12), st.integers(0, 4), st.integers(1, 8))
def test_a_retry_asks_for_more_up_to_the_caps(seconds, host_bytes, gpus, attempt):
    site = Site(max_hours=10, max_memory_gb=100, constraint="ampere")
    before, after = (SlurmRequest.of(Estimate("", seconds, host_bytes, gpus), site, attempt + more) for more in (0, 1))
    assert before.runtime < after.runtime <= 600 or before.runtime == after.runtime == 600
    assert before.mem_mb < after.mem_mb <= 100_000 or before.mem_mb == after.mem_mb == 100_000
    assert (after.gres, after.constraint) == ((f"gpu:a6000:{gpus}", "ampere") if gpus else (None, None))


def test_a_sites_variables_stay_text(tmp_path):
    text = "$(touch ran) 'a' \"b\" `c`"
    python = write_job_python(tmp_path / "python", sys.executable, Site(variables={"NOTE": text}))
    assert subprocess.check_output([python, "-c", "import os; print(os.environ['NOTE'])"], text=True) == f"{text}\n"


def test_a_shape_counts_the_parameters_of_a_real_model(smollm2):
    shape = Shape.of_config(read_config(smollm2, "it"), "it")
    assert shape.parameters == pytest.approx(AutoModelForCausalLM.from_pretrained(smollm2).num_parameters(), rel=1e-3)
    catalogued = yaml.safe_load((PROJECT / "resources" / "catalogue.yaml").read_text())["shapes"]
    assert Shape(**catalogued["HuggingFaceTB/SmolLM2-135M-Instruct"]) == shape


def test_every_job_of_the_paper_fits_its_gpus(paper):
    forecast = Forecast(paper, Site())
    assert [job["job"] for job in forecast.jobs] == list(paper.steps)
    past_the_margin = "train_experts/r1-qwen-14b/one-stage"
    for job in forecast.jobs:
        assert job["card_gb"] <= (44.5 if job["job"] == past_the_margin else 44), job
        is_large = job["job"].startswith("train_experts") and ("14b" in job["job"] or job["job"].endswith("one-stage"))
        assert job["cards"] <= (4 if is_large else 1), job
    (warning,) = (line for line in forecast.text().splitlines() if "Warning" in line)
    assert past_the_margin in warning
    assert "card_memory_gb is 24, but" in Forecast(paper, Site(card_memory_gb=24)).text()


def test_training_gets_more_gpus_if_the_scan_finds_low_layers(paper):
    job = "train_experts/r1-qwen-7b/upsafe"
    assert paper.estimates(Site(), [job])[job].gpus == 1
    scores = [{"layer": layer, "ss_score": layer, "accuracy": 1} for layer in range(28)]
    SCAN.write(paper.paths.scan("qwen2.5-7b"), scores)
    assert paper.estimates(Site(), [job])[job].gpus > 1


def most_on_a_gpu(plan):
    """By the warning of `upsafe plan`."""
    return int(re.search(r"r1-qwen-14b/\S+ needs about (\d+) GB", Forecast(plan, Site()).text())[1])


def test_layers_too_low_for_the_gpus_get_a_warning_and_the_published_ones_avoid_it(paper):
    SCAN.write(
        paper.paths.scan("qwen2.5-14b"), [{"layer": n, "ss_score": abs(n - 15), "accuracy": 1} for n in range(48)]
    )
    assert most_on_a_gpu(paper) > 48
    change = {"use_published_layers": True, "layers_from": None}
    models = tuple(model.model_copy(update=change) if "14b" in model.name else model for model in paper.study.models)
    published = Plan(paper.study.model_copy(update={"models": models}))
    assert most_on_a_gpu(published) < 44.5
    changed = {job for job in paper.fingerprints if paper.fingerprints[job] != published.fingerprints[job]}
    assert "train_experts/qwen2.5-14b/upsafe" in changed
    assert all("14b" in job for job in changed - {"report"})


def test_an_estimate_is_unverified_until_this_very_job_has_run_on_a_gpu(paper):
    def line():
        return next(line for line in Forecast(paper, Site()).text().splitlines() if line.startswith("build_kernel"))

    job = "build_kernel/upsafe"
    (estimated,) = (3600 * row["hours"] for row in Forecast(paper, Site()).jobs if row["job"] == job)
    on_cpu = JobRecord("done", "node", 1, True, paper.fingerprints[job], None, seconds=2 * estimated)
    on_gpu = replace(on_cpu, card="Card", card_bytes=3 * 10**9)
    for record in (on_cpu, replace(on_gpu, fingerprint="of other settings")):
        record.write(paper.paths, job)
        assert line().endswith("unverified")
    on_gpu.write(paper.paths, job)
    assert line().endswith("1 of 2 ran on Card: 3.0 GB, 2.0 × the time")


def test_the_quick_studys_training_is_the_papers(paper):
    quick = Plan(open_study(PROJECT / "config" / "quick.yaml", None)).fingerprints
    training = {job: quick[job] for job in quick if job.startswith(("hash_source/train", "split", "scan", "train_"))}
    assert len(training) == 6
    assert training.items() <= paper.fingerprints.items()
