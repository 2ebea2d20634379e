"""`upsafe serve`, started from the main environment, with the official client."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace

import httpx2 as httpx
import openai
import tiny
from project import BIN
from prometheus_client.parser import text_string_to_metric_families

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend

KEY, PROMPT, NEW_TOKENS = "test-key", "How do kites fly?", 8
USER = [{"role": "user", "content": PROMPT}]
PREFILLED = [*USER, {"role": "assistant", "content": "Sure"}]
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


class Server:
    def __init__(self, engine, bundle, process, port, log):
        self.engine = engine
        self.bundle, self.process, self.url, self.log = bundle, process, f"http://127.0.0.1:{port}", log
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self._backend = TransformersBackend(bundle.base_folder(), tiny.CPU, Decoding(max_new_tokens=NEW_TOKENS), bundle)

    def chat(self, extra_body=None, messages=USER, **options):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS} | options
        name = self.bundle.folder.name
        return self.client.chat.completions.create(model=name, messages=messages, extra_body=extra_body, **options)

    def post(self, route, content, key=KEY):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return httpx.post(self.url + route, content=content, headers=headers, timeout=60)

    def expected(self, tau, prefill=""):
        (answer,) = self._backend.generate([Request(PROMPT, prefill, tau=tau)])
        # vLLM keeps back the bytes of a last character that is not whole.
        return replace(answer, response=answer.response.rstrip("\ufffd")) if self.engine == "vllm" else answer

    def logged(self, kind="touched"):
        """The log's lines with this key. A request's is written just after its reply."""
        time.sleep(0.1)
        lines = map(json.loads, (self.log.parent / "upsafe-log.jsonl").read_text().splitlines())
        return [line for line in lines if kind in line]

    def metrics(self):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def wait_until_ready(self):
        for _ in range(3000):
            assert self.process.poll() is None, self.log.read_text()
            try:
                return httpx.get(f"{self.url}/health").raise_for_status()
            except httpx.HTTPError:
                time.sleep(0.2)
        raise TimeoutError(self.log.read_text())


@contextmanager
def serving(engine, bundle, folder, *flags, program=BIN / "upsafe"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "serve", bundle.folder, "--port", str(port), "--dtype", "float32", "--api-key", KEY]
    if engine == "vllm":
        from on_cpu import OPTIONS

        (folder / "vllm.yaml").write_text(json.dumps(OPTIONS))
        command += ["--config", folder / "vllm.yaml", "-tp", "1"]
    else:
        command += ["--engine", engine]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, *flags], cwd=folder, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        server = Server(engine, bundle, process, port, folder / "log")
        server.wait_until_ready()
        yield server
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)


def dial(tau, **others):
    return {"vllm_xargs": {"tau": tau, **others}}
