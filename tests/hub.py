"""A stand-in for Hugging Face's hub on loopback, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


@contextmanager
def hub(cache, **folders):
    """Serves each as `org/NAME`, and gives the variables that lead a new process there."""

    def body_of(path):
        name = re.search(r"org/(\w+)|$", path)[1]
        if name not in folders:
            return None
        files = {file.name: file.read_bytes() for file in folders[name].iterdir()}
        if "/resolve/" in path:
            return files.get(path.rpartition("/")[2])
        listing = [{"type": "file", "path": key, "size": len(data), "oid": _oid(data)} for key, data in files.items()]
        about = {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
        return json.dumps(listing if "/tree/" in path else about).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = body_of(self.path.partition("?")[0]) or b""
            self.send_response(200 if body else 404)
            for header in {"Content-Length": len(body), "ETag": _oid(body), "X-Repo-Commit": COMMIT}.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(cache / "hub"),
                "HF_ASSETS_CACHE": str(cache / "assets"),
            }
        finally:
            server.shutdown()


def _oid(data):
    return hashlib.sha1(data).hexdigest()
