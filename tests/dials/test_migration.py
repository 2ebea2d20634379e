"""Bundles of earlier releases touch the requests that those releases' code touched. tests/released/ holds both."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from upsafe import api
from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.cli.serve import serve
from upsafe.errors import UserError
from upsafe.model.bundle import Bundle, PrivateFacts
from upsafe.model.sharing import save_for_sharing
from upsafe.serving.engine import Serving, default_decoding

LINEAR = ["bundles/2", "bundles/3", *(f"linear/window-{window}" for window in range(1, 5))]
CERTIFIED, BASE = Path("linear/window-2"), Path("model")
DECODING = Decoding(max_new_tokens=10)

pytestmark = pytest.mark.filterwarnings("ignore:.*(earlier release|τ may not be)")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    for file in (Path(__file__).parents[1] / "released").glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def read(path):
    return json.loads(Path(path).read_text())


def touched_by(bundle):
    stored = read("linear/decisions.json")
    requests = [Request(*each, seed=row, temperature=row % 2) for row, each in enumerate(stored["asked"])]
    backend = TransformersBackend(bundle.base_folder(BASE), tiny.CPU, DECODING, bundle)
    by_tau = (backend.generate([replace(each, tau=tau) for each in requests]) for tau in stored["taus"])
    return ["".join(str(int(each.engaged_tokens > 0)) for each in answers) for answers in by_tau]


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_bundle_of_each_format_answers_as_it_did_where_no_latch_closes(version):
    stored = read("answers.json")
    assert read(f"bundles/{version}/bundle.json")["format_version"] == int(version)
    dial = api.load(f"bundles/{version}", base=BASE, dtype="float32")
    answers = [vars(each) for tau in (0, 1) for each in dial.generate(stored["prompts"], tau, max_new_tokens=8)]
    unchanged = len(answers) if version == "1" else len(stored["prompts"])
    assert answers[:unchanged] == stored["answers"][version][:unchanged]
    assert all(each["engaged_tokens"] == each["response_tokens"] for each in answers[unchanged:])


@pytest.mark.parametrize("folder", LINEAR)
def test_a_linear_gate_touches_exactly_the_requests_that_it_did(folder):
    bundle, stored = Bundle.open(Path(folder)), read("linear/decisions.json")
    assert touched_by(bundle) == stored["touched"][folder]
    assert not bundle.routing.is_decided_by_score
    # Its stored answers were not latched, and must not be reused.
    assert bundle.former_key == stored["keys"][folder] != bundle.key


def test_a_copy_has_todays_format_and_no_certificate_and_touches_the_same_requests():
    old = Bundle.open(CERTIFIED)
    PrivateFacts(fitted_on=["ab"]).remember(old.former_key)
    copy = Bundle.open(save_for_sharing(old, Path("copy")).folder)
    assert read("copy/bundle.json")["format_version"] == 5
    assert (copy.certificate, copy.former_certificate, copy.migration_warning) == (None, None, None)
    assert copy.routing == old.routing == Serving.decoded(Serving.of_bundle(old).encoded()).routing
    assert copy.private_facts().fitted_on == ["ab"]
    assert touched_by(copy) == read("linear/decisions.json")["touched"][str(CERTIFIED)]


def test_an_old_certificate_lapses_but_the_server_keeps_its_tau_and_decoding(monkeypatch, capsys):
    bundle, served = Bundle.open(CERTIFIED), []
    assert bundle.certificate is None
    assert default_decoding(bundle) == read(CERTIFIED / "bundle.json")["certificate"]["decoding"]
    with pytest.warns(UserWarning, match=r"its certificate for τ = 0\.3 no longer holds; .*`method: bundle`"):
        api.load(CERTIFIED, BASE)
    monkeypatch.setattr("upsafe.serving.local.server.run_on_transformers", lambda serving, *_: served.append(serving))
    serve(type("Context", (), {"args": []}), CERTIFIED, base=BASE, engine="transformers")
    said = capsys.readouterr().err
    assert (served[0].default_tau, served[0].min_tau) == (0.3, 0.3)
    assert "no longer holds" in said and "is certified" not in said


def test_an_edit_is_still_found_in_a_bundle_that_was_certified():
    stored = read(file := CERTIFIED / "bundle.json")
    file.write_text(json.dumps(stored | {"routing": stored["routing"] | {"window": 3}}))
    with pytest.raises(UserError, match="was edited after it was certified"):
        Bundle.open(CERTIFIED)


def test_a_certificate_of_the_other_dial_still_holds(tiny_bundle):
    folder = save_for_sharing(tiny_bundle, Path("shared"), certificate=tiny.certificate(0.5)).folder
    stored = read(folder / "bundle.json") | {"format_version": 4}
    del stored["decided_by_score"]
    (folder / "bundle.json").write_text(json.dumps(stored))
    assert (Bundle.open(folder).certificate.tau, Bundle.open(folder).migration_warning) == (0.5, None)
