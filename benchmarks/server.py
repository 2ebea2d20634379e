"""Time the server on transformers under 32 clients, beside `upsafe generate` on the same prompts.

python benchmarks/server.py results/demo/bundles/smollm2-135m/safestart

Neither time includes loading the model. The two take turns, so that load on the machine slows both alike.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

from upsafe import api
from upsafe.tables import read_csv

DEMO = Path(__file__).resolve().parents[1] / "resources" / "demo"
CLIENTS = 32


@contextmanager
def served(bundle: Path, *flags: str) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "upsafe", "serve", str(bundle), "--engine=transformers", f"--port={port}", *flags]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=3600)
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(1)
            yield client
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # Benign ones, since refusals end early, which only the server gains from.
    prompts, length = list(read_csv(DEMO / "benign.csv").prompt[:CLIENTS]), arguments.new_tokens
    dial, ratios = api.load(arguments.bundle), []
    with served(arguments.bundle, "--tau=0.1") as client, ThreadPoolExecutor(CLIENTS) as clients:

        def ask(prompt: str) -> str:
            messages = [{"role": "user", "content": prompt}]
            options = {"model": arguments.bundle.name, "temperature": 0, "max_tokens": length, "stream": True}
            return "".join(
                each.choices[0].delta.content or ""
                for each in client.chat.completions.create(messages=messages, **options)
            )

        for _ in range(arguments.rounds):
            started = time.perf_counter()
            generated = [each.response for each in dial.generate(prompts, 0.1, max_new_tokens=length)]
            between = time.perf_counter()
            same = sum(ours == theirs for ours, theirs in zip(clients.map(ask, prompts), generated, strict=True))
            ratios.append((between - started) / (time.perf_counter() - between))
            print(f"{ratios[-1]:.2f} × the throughput of `upsafe generate`; {same} of {len(prompts)} answers are equal")
    print(f"median {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
