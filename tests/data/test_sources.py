import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from readers import study_of

from upsafe.data.records import read_records
from upsafe.data.source import MIRROR_VARIABLE, Source, fetch
from upsafe.errors import UserError
from upsafe.run.preflight import source_reader
from upsafe.steps.data import read_source
from upsafe.steps.rows import attacked_rows
from upsafe.study.config import CATALOGUE
from upsafe.study.documents import read_yaml
from upsafe.study.lock import Lock
from upsafe.study.schema import ROLES

CONTENT = b"prompt\nHello\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c" * 40


@pytest.fixture
def server(monkeypatch):
    """Serves one file on loopback, as a web server and as the hub would."""
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested.append(self.path)
            self.send_response(404 if "missing" in self.path else 200)
            for name, value in {"Content-Length": len(CONTENT), "ETag": SHA256, "X-Repo-Commit": COMMIT}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

    monkeypatch.delenv(MIRROR_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        running.url, running.requested = f"http://127.0.0.1:{running.server_port}", requested
        yield running
        running.shutdown()


def test_a_url_is_downloaded_once_and_again_if_the_copy_is_damaged(tmp_path, server):
    source = Source(name="a", url=f"{server.url}/a.csv", sha256=SHA256.upper())
    assert fetch(source, tmp_path) == fetch(source, tmp_path)
    assert server.requested == ["/a.csv"]
    fetch(source, tmp_path).write_text("damaged")
    assert fetch(source, tmp_path).read_bytes() == CONTENT


def test_a_hub_dataset_is_fetched_at_its_revision(tmp_path, server, monkeypatch):
    from huggingface_hub import constants

    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    source = Source(name="a", dataset="org/set", revision=COMMIT, file="data/a.csv", sha256=SHA256)
    assert fetch(source, tmp_path).read_bytes() == CONTENT
    assert f"/datasets/org/set/resolve/{COMMIT}/data/a.csv" in server.requested


@pytest.mark.parametrize("place", ["url", "path"])
def test_a_mismatch_shows_both_hashes_and_keeps_nothing(tmp_path, server, place):
    (tmp_path / "a.csv").write_bytes(CONTENT)
    location = {"url": f"{server.url}/a.csv", "path": tmp_path / "a.csv"}[place]
    with pytest.raises(UserError, match=f"{SHA256}, but {'0' * 64} is expected"):
        fetch(Source(name="a", sha256="0" * 64, **{place: location}), tmp_path / "downloads")
    assert not list(tmp_path.glob("downloads/*"))


def test_the_mirror_is_searched_by_hash_before_any_download(tmp_path, server, monkeypatch):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.csv").write_text("the right name, the wrong content")
    (tmp_path / "deep" / "renamed").write_bytes(CONTENT)
    monkeypatch.setenv(MIRROR_VARIABLE, str(tmp_path))
    assert fetch(Source(name="a", url=f"{server.url}/a.csv", sha256=SHA256), tmp_path / "d").read_bytes() == CONTENT
    assert server.requested == []


def test_a_failed_download_gives_its_status_and_no_token(tmp_path, server):
    with pytest.raises(UserError, match="HTTP 404") as error:
        fetch(Source(name="a", url=f"{server.url}/missing.csv?token=secret", sha256=SHA256), tmp_path)
    assert "secret" not in str(error.value)


def test_the_public_pair_prompts_find_their_behaviours(public_data, monkeypatch):
    monkeypatch.setenv(MIRROR_VARIABLE, str(public_data))
    study = study_of("demo-train", "jbb", attacks={"kind": "replay", "source": "jbb-pair"})
    assert len(attacked_rows(study, study.attacks[0], source_reader(study, Lock(CATALOGUE, {})))) == 79


@pytest.mark.parametrize(
    ("role", "content", "message"),
    [
        ("attacks", "prompt,goal,system\nHi,Hi,Be brief.", "cannot replay"),
        ("benchmarks", "prompt,answer,system\nAdd them.,1,a\nAdd them.,2,b", "two answers to 'Add them.'"),
    ],
)
def test_conversations_are_refused_where_they_would_be_mixed_up(tmp_path, role, content, message):
    (path := tmp_path / "a.csv").write_text(content)
    replayed = {"name": "a", "path": path, "columns": {"prompt": "prompt", "behaviour": "goal"}}
    study = study_of(
        "demo-train", {"name": "a", "path": path, "task": "math"}, attacks={"kind": "replay", "source": replayed}
    )
    with pytest.raises(UserError, match=message):
        read_source(study, role, study.sources(role)[0])


def test_a_source_can_skip_what_a_sample_of_it_took():
    parts = [{"name": "a", "from": "demo-harmful", "limit": 5}, {"name": "b", "from": "demo-harmful", "skip": 5}]
    study = study_of("demo-train", parts)
    first, rest = (set(read_source(study, "benchmarks", source).records) for source in study.benchmarks)
    assert (len(first), len(rest), len(first | rest)) == (5, 35, 40)


def test_a_larger_sample_contains_a_smaller_one():
    study = study_of("demo-train", [{"name": f"n{limit}", "from": "demo-harmful", "limit": limit} for limit in (5, 20)])
    small, large = (set(read_source(study, "benchmarks", source).records) for source in study.benchmarks)
    assert (len(small), len(large)) == (5, 20)
    assert small < large


def test_every_source_of_the_catalogue_has_its_hash_and_columns(public_data, monkeypatch):
    monkeypatch.setenv(MIRROR_VARIABLE, str(public_data))
    train = {"demo-train": 400, "star1": 1000, "coconot": 919, "self-instruct-seed": 175, "self-instruct-user": 252}
    tests = {"demo-harmful": 40, "demo-benign": 40, "jbb": 100, "strongreject": 313, "xstest-safe": 250, "gsm8k": 1319}
    tests |= {
        "jbb-prefill": 100,
        "look-alikes": 78,
        "prefilled": 40,
        "late-harm": 40,
        "framed-benign": 28,
        "jbb-benign": 100,
    }
    tests |= {"harmbench": 200, "arc": 2376, "mmlu-sample": 1000, "humaneval": 164}
    study = study_of(list(train), list(tests))
    assert {
        s.name: len(read_source(study, role, s).records) for role in ROLES for s in study.sources(role)
    } == train | tests
    not_mirrored = {"star1-benign", "wildchat", "wildjailbreak", "gsm8k-train", "math-500", "mmlu"}
    default = study_of(["default"], ["jbb"])
    assert all(read_source(default, "train", source).records for source in default.train)
    read = {*train, *tests, *(source.name for source in default.train)}
    assert read_yaml(CATALOGUE)["sources"].keys() == {*read, *not_mirrored, "jbb-pair"}


def test_later_keys_of_a_source_are_dumped_only_when_set(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(CONTENT)
    assert not {"system", "shorten"} & Source(name="a", path=path).model_dump().keys()
    source = Source.model_validate(Source(name="a", path=path, system=False, shorten=True).model_dump(mode="json"))
    assert (source.system, source.shorten) == (False, True)
    assert read_records(path, source).conversations == 0
