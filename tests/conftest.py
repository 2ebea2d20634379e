"""Imports only what a bare GPU machine has: torch, transformers, peft and pytest."""

import gc
import os
from pathlib import Path

import pytest
import torch

# Before anything imports Triton. With no GPU, its interpreter runs the kernels.
os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

import tiny

pytest.register_assert_rewrite("server_suite")

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module", autouse=True)
def little_to_collect():
    """statsmodels collects garbage in every Holm correction, which among torch's objects takes a third of a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory, tiny_model):
    return tiny.save_bundle(tmp_path_factory.mktemp("bundle"), tiny_model)


@pytest.fixture(scope="session")
def smollm2():
    from upsafe.model.base import identify_repo
    from upsafe.study.documents import read_yaml

    return identify_repo(**read_yaml(ROOT / "resources" / "catalogue.yaml")["models"]["smollm2-135m"]).folder()


@pytest.fixture(scope="session")
def public_data():
    """A folder with copies of the catalogue's sources, and XSTest's labelled completions."""
    folder = Path(os.environ.get("UPSAFE_DATA_MIRROR") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("needs the public data sets; name their folder in UPSAFE_DATA_MIRROR")
    return folder.resolve()


# What `make test-unit` leaves out, besides the tests that need a download.
SLOW = (
    "test_bare_machine",
    "workflow/",
    "kernels/",
    "cli/",
    "training/",
    "defences/",
    "test_api.py",
    "emulated_gpu/",
    "run/test_paper_cost.py",
    "serving/test_local_server.py",
    "model/test_gemma_and_phi.py",
    "analysis/test_certified.py",
    "analysis/test_wrong_certificates.py",
    "backends/test_timed_process.py",
    "dials/test_safestart_training.py",
    "judges/test_harm.py",
    "judges/test_judges.py",
    "judges/test_sandbox.py",
    "model/test_own_models.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW) or {"smollm2", "public_data"} & {*item.fixturenames}:
            item.add_marker("slow")
