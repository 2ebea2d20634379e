"""`snakemake download` and the lock file, against a local server that stands for the web and the hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FIRST, SECOND = b"prompt\nName a fruit.\n", b"prompt\nName a tree.\n"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_gated = "/gated" in self.path
            self.send_response(403 if is_gated else 200)
            if is_gated:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            self.wfile.write(b"" if is_gated else self.server.content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url, running.content = f"http://127.0.0.1:{running.server_port}", FIRST
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def test_the_lock_file_is_enforced_and_writing_it_reruns_nothing(fresh, server):
    fresh.config["benchmarks"] = [{"name": "web", "url": f"{server.url}/a.csv?token=secret", "label": "benign"}]
    lock, rows = fresh.folder / "tiny.lock", "results/tiny/work/select_rows/web/rows.parquet"
    server.content = b"<html>Log in</html>"
    assert fresh.snakemake("download", check=False).status == 1
    assert not lock.exists()

    server.content = FIRST
    assert fresh.snakemake(rows).rules == {"hash_source", "select_rows"}
    lock.unlink()
    assert fresh.snakemake("download").jobs == fresh.snakemake(rows).jobs == set()
    first = hashlib.sha256(FIRST).hexdigest()
    assert list(json.loads(lock.read_text())["pins"].values()) == [first]
    assert "secret" not in lock.read_text()

    server.content = SECOND
    shutil.rmtree(fresh.store / "sources")
    assert f"but {first} is expected" in fresh.snakemake("download", check=False).output
    lock.write_text(lock.read_text().replace(first, hashlib.sha256(SECOND).hexdigest()))
    assert fresh.snakemake(rows).rules == {"hash_source", "select_rows"}
    lock.write_text("<<<<<<< HEAD")
    assert "tiny.lock is damaged" in fresh.snakemake("--dry-run", check=False).output


def test_every_gated_repository_is_named_with_its_page(fresh, server, tmp_path):
    fresh.environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub")}
    fresh.config["models"] = [{"name": "a", "repo": "org/gated-model"}]
    fresh.config["judges"] = [{"name": "wildguard", "model": "org/gated-judge"}]
    fresh.config["benchmarks"] = [
        {"name": "b", "dataset": "org/gated-set", "revision": "c" * 40, "file": "a.csv", "label": "benign"}
    ]
    run = fresh.snakemake(check=False)
    assert run.jobs == set()
    for page in ("org/gated-model", "org/gated-judge", "datasets/org/gated-set"):
        assert f"is gated: accept its terms at https://huggingface.co/{page}," in run.output
