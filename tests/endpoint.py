"""A local OpenAI-compatible server, whose replies a test decides."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", status=200, message=None, choice=None, **body):
    """`message`, `choice` and `body` hold further fields of each."""
    message = {"role": "assistant", "content": content} | (message or {})
    choice = {"index": 0, "finish_reason": finish_reason, "message": message} | (choice or {})
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]} | body
    return status, json.dumps(body)


def error(status, message="Stopped.", **fields):
    return status, json.dumps({"error": {"message": message} | fields})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = self.server.subject(request["messages"][-1]["content"])
        with self.server.lock:
            self.server.requests.append((self.headers["Authorization"], request))
            self.server.attempts[response] += 1
        if reply := self.server.reply(response, self.server.attempts[response]):
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(reply[1].encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def endpoint(reply, subject=lambda message: json.loads(message)["response"]):
    """`reply(subject of the last message, attempt)` gives the status and the body, or None to hang up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.requests, server.attempts, server.lock = reply, [], Counter(), threading.Lock()
        server.subject = subject
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
