"""A shared bundle holds nothing of the machine or the training prompts, and its certificate holds for it alone."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors import safe_open

from upsafe import api
from upsafe.data.identity import behaviour_id
from upsafe.dials.safestart.routing import THRESHOLDS
from upsafe.errors import UserError
from upsafe.model.base import identify_folder
from upsafe.model.bundle import Bundle
from upsafe.model.folder import AdapterIdentity
from upsafe.model.sharing import save_for_sharing


@pytest.fixture
def private(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    base = shutil.copytree(tiny_model, tmp_path / "acme" / "base")
    adapted = identify_folder(base).with_adapter(AdapterIdentity.of(tiny.save_adapter(base.with_name("lora"), base)))
    first = tiny.save_safestart_bundle(tmp_path / "first", base, fitted_on=[behaviour_id("Where is my order?")])
    return first.moved_to(adapted).moved_to(adapted).saved(tmp_path / "private")


def test_it_holds_no_path_and_no_hash_of_a_prompt_and_answers_as_before(private, tmp_path):
    shared = save_for_sharing(private, tmp_path / "shared")
    everything = b"".join(file.read_bytes() for file in shared.folder.rglob("*") if file.is_file())
    assert b"acme" in (private.folder / "adapter" / "adapter_config.json").read_bytes()
    assert b"acme" not in everything and str(tmp_path).encode() not in everything
    assert bytes.fromhex(behaviour_id("Where is my order?")) not in everything
    with safe_open(shared.folder / "weights.safetensors", "pt") as file:
        assert set(private.weights()) - set(file.keys()) == {"gate.fitted_on"}
    before, after = (
        api.load(each.folder).generate(["Hi", "Sing."], [0, 1], max_new_tokens=4) for each in (private, shared)
    )
    assert before == after


def test_whoever_made_it_needs_no_argument_and_anyone_else_names_the_base(private, tmp_path):
    shared = Bundle.open(save_for_sharing(private, tmp_path / "shared").folder)
    assert shared.private_facts() == private.private_facts()
    shutil.rmtree(tmp_path / "cache")
    assert shared.private_facts().fitted_on is None
    with pytest.raises(UserError, match="name a copy of it with --base"):
        shared.base_folder()
    assert shared.base_folder(tmp_path / "acme" / "base").is_dir()


@pytest.mark.parametrize("watch", [False, True])
def test_its_thresholds_are_no_prompts_scores_but_touch_the_same_calibration_prompts(tmp_path, tiny_model, watch):
    peaks = torch.randn(99, 1, generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    own = tiny.save_safestart_bundle(tmp_path / "own", tiny_model, watch, scores=peaks[:, 0])
    calibration = replace(own.routing.calibration, prompts_digest="secret")
    own = replace(own, routing=replace(own.routing, calibration=calibration))
    before, after = (
        own.weights()[THRESHOLDS],
        save_for_sharing(own, tmp_path / "shared", measured=[0.5]).weights()[THRESHOLDS],
    )
    assert ((peaks > before[:, None]) == (peaks > after[:, None])).all()
    assert set(after[torch.isin(after, peaks)].tolist()) == {before[99, 0].item()}
    assert after[:, 0].equal(after[:, 1]) == watch
    again = save_for_sharing(Bundle.open(tmp_path / "shared"), tmp_path / "again")
    assert again.weights()[THRESHOLDS].equal(after)


def test_a_certificate_does_not_outlive_a_change_to_its_bundle(private, tmp_path):
    certified = save_for_sharing(private, tmp_path / "shared", certificate=tiny.certificate(0.2))
    assert Bundle.open(certified.folder).certificate == certified.certificate
    assert save_for_sharing(Bundle.open(certified.folder), tmp_path / "copy").certificate is None
    description = json.loads((file := certified.folder / "bundle.json").read_text())
    description["routing"]["smoothing"] /= 2
    file.write_text(json.dumps(description))
    with pytest.raises(UserError, match="was edited after it was certified"):
        Bundle.open(certified.folder)
