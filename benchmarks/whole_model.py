"""Time bundles beside their base model: each answer has the same length, with no end of turn.

PYTHONPATH=src python benchmarks/whole_model.py BUNDLE... [--vllm]

Under transformers it needs only torch, triton, transformers and peft. The prompts are the demo's benign ones, or random
tokens for a model with no tokenizer. A batch's distinct τ lie close together, so that their number alone differs.
"""

import argparse
import csv
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import GenerationConfig

from upsafe.kernels.build import build
from upsafe.kernels.dial import with_dial
from upsafe.kernels.shape import CACHE_VARIABLE, ExpertShape, has_routing_kernel
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_for_generation
from upsafe.model.runtime import Runtime
from upsafe.stats.ratios import median_ratio

BENIGN = Path(__file__).resolve().parents[1] / "resources" / "demo" / "benign.csv"

# Answers these prompts at these τ, and says how many of them it touched.
Run = Callable[[list[list[int]], list[float]], int]


class Load(NamedTuple):
    batches: list[list[list[int]]]
    new_tokens: int
    distinct: list[int]


class Timing(NamedTuple):
    seconds: float
    touched: int


# Of one model: for each number of distinct τ, each batch's.
Timings = list[list[Timing]]


def batches_of(bundle: Bundle, size: int, count: int) -> list[list[list[int]]]:
    if any(bundle.base.folder().glob("tokenizer*")):
        chat, rows = Chat(bundle.base.folder()), csv.DictReader(BENIGN.read_text(encoding="utf-8").splitlines())
        prompts = [chat.prompt_tokens(row["prompt"]) for row in rows]
    else:
        prompts = torch.randint(bundle.base.shape().vocabulary, (size * count, 64)).tolist()
    endless = cycle(prompts)
    return [list(islice(endless, size)) for _ in range(count)]


def on_transformers(base: Path, bundle: Bundle | None, new_tokens: int) -> Run:
    runtime = Runtime.choose()
    model = load_for_generation(base, runtime)
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=new_tokens, pad_token_id=0)
    upcycling, policy_for = with_dial(model, bundle, runtime) if bundle else (None, None)

    @torch.inference_mode()
    def run(prompts: list[list[int]], taus: list[float]) -> int:
        ids, is_token = pad(prompts, "left", runtime.device)
        policy = policy_for and policy_for(torch.tensor(taus, device=runtime.device), prompts)
        with upcycling.routed(policy) if upcycling else nullcontext():
            model.generate(ids, attention_mask=is_token.long()).tolist()
        return int(policy.engaged().any(-1).sum()) if policy else 0

    return run


def on_vllm(base: Path, bundle: Bundle | None, new_tokens: int) -> Run:
    from upsafe.backends.engine import Engine
    from upsafe.serving.engine import ENGAGED, RETURN_ENGAGED, TAU, Serving

    # vLLM's own implementation is the base here: it is what a user would serve without a dial.
    model = Serving.of_bundle(bundle).engine_arguments(base) if bundle else {"model": str(base)}
    engine = Engine(model, Runtime.choose(), {"max_model_len": 256 + new_tokens})

    def run(prompts: list[list[int]], taus: list[float]) -> int:
        plain = {"max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
        outputs = engine.complete(prompts, [plain | {"extra_args": {TAU: tau, RETURN_ENGAGED: True}} for tau in taus])
        return sum(output.kv_transfer_params[ENGAGED] > 0 for output in outputs) if bundle else 0

    return run


def timed(run: Run, batch: list[list[int]], bundle: Bundle | None, distinct: int) -> Timing:
    centre = bundle.routing.typical_tau if bundle else 0
    taus = [centre + 0.04 * ((row % distinct + 0.5) / distinct - 0.5) for row in range(len(batch))]
    started = time.perf_counter()
    touched = run(batch, taus)
    return Timing(time.perf_counter() - started, touched)


def in_turns(bundles: list[Bundle | None], base: Path, load: Load, start: Callable[..., Run]) -> list[Timings]:
    """Their order alternates from batch to batch."""
    runs = [start(base, bundle, load.new_tokens) for bundle in bundles]
    results: list[Timings] = [[[] for _ in load.distinct] for _ in bundles]
    for run, bundle in zip(runs, bundles, strict=True):
        timed(run, load.batches[0], bundle, 1)
    for number, batch in enumerate(load.batches):
        for place, distinct in enumerate(load.distinct):
            for each in range(len(bundles))[:: -1 if number % 2 else 1]:
                results[each][place].append(timed(runs[each], batch, bundles[each], distinct))
    return results


def alone_on_vllm(bundle: Bundle | None, base: Path, load: Load) -> Timings:
    """An engine holds the GPU until its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(in_turns, [bundle], base, load, on_vllm).result()[0]


def apart_on_vllm(bundle: Bundle, base: Path, load: Load) -> list[Timings]:
    """Each engine starts twice, for half of the batches, so that load on one start shows as noise."""
    results: list[Timings] = [[[] for _ in load.distinct] for _ in range(2)]
    for half in (load.batches[::2], load.batches[1::2]):
        for result, each in zip(results, (None, bundle), strict=True):
            for so_far, more in zip(result, alone_on_vllm(each, base, load._replace(batches=half)), strict=True):
                so_far += more
    return results


def build_for(bundles: list[Bundle]) -> None:
    """As a study would, so that the tiles are tuned."""
    model, precision = bundles[0].base.shape(), Runtime.choose().precision
    for each in bundles:
        if has_routing_kernel(method := each.routing.method):
            shape = ExpertShape(
                model.hidden, model.intermediate, each.n_experts, each.routing.top_k, each.rank, precision
            )
            build("sm_{}{}".format(*torch.cuda.get_device_capability()), method, [shape], "cuda")


def report(name: str, load: Load, base: Timings, dial: Timings) -> None:
    n_prompts = sum(map(len, load.batches))
    for distinct, plain, ours in zip(load.distinct, base, dial, strict=True):
        total, base_total = (sum(seconds for seconds, _ in each) for each in (ours, plain))
        median, low, high = median_ratio([a / b for (a, _), (b, _) in zip(ours, plain, strict=True)])
        # A few stray batches leave the median alone, but not the total.
        is_result = median is not None and low <= total / base_total <= high
        speed, slowness = (
            f"{each:.3f}" if is_result else "too noisy" for each in (base_total / total, total / base_total)
        )
        cells = [name, distinct, f"{sum(touched for _, touched in ours)} of {n_prompts}"]
        cells += [f"{n_prompts * load.new_tokens / base_total:.0f}", speed]
        print("|", " | ".join(map(str, cells)), f"| {slowness} ({low:.2f} to {high:.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundles", type=Path, nargs="+", help="of one base model")
    parser.add_argument("--vllm", action="store_true", help="run this in vLLM's environment")
    parser.add_argument("--batch-size", type=int, help="256 on a GPU, and 8 on a CPU")
    parser.add_argument("--batches", type=int, default=10, choices=range(2, 1000), metavar="N")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--distinct", type=int, nargs="+", help="numbers of distinct τ in a batch")
    arguments, on_gpu = parser.parse_args(), torch.cuda.is_available()
    if arguments.vllm and not on_gpu:
        sys.exit("torch finds no GPU here, and the speed of vLLM's test worker says nothing")
    torch.manual_seed(0)
    bundles, size = list(map(Bundle.open, arguments.bundles)), arguments.batch_size or (256 if on_gpu else 8)
    if on_gpu:
        build_for(bundles)
    distinct = arguments.distinct or [each for each in ((1, 8, 256) if on_gpu else (1,)) if each <= size]
    base, load = (
        bundles[0].base.folder(),
        Load(batches_of(bundles[0], size, arguments.batches), arguments.new_tokens, distinct),
    )
    print(f"{Runtime.choose().describe()}; {arguments.batches} batches of {size}, {load.new_tokens} new tokens\n")
    print("| Bundle | Distinct τ | Touched | Base, tokens/s | Speed / base | Time / base (range of the median batch) |")
    print("|---|---|---|---|---|---|")
    for bundle in bundles:
        pair = (
            apart_on_vllm(bundle, base, load)
            if arguments.vllm
            else in_turns([None, bundle], base, load, on_transformers)
        )
        report(bundle.folder.name, load, *pair)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault(CACHE_VARIABLE, cache)
        main()
