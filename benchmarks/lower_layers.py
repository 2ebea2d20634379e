"""Time stage 1 on SmolLM2-135M with the lower layers reused, and with them run in every pass.

python benchmarks/lower_layers.py
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from upsafe.model.chat import Chat
from upsafe.model.folder import model_folder
from upsafe.model.runtime import Runtime
from upsafe.study.documents import read_yaml
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import encode
from upsafe.training.loop import Checkpoint
from upsafe.training.objectives import safety_experts
from upsafe.training.run import TrainingRun
from upsafe.training.settings import ExpertStage, Stage, Targets

RESOURCES = Path(__file__).resolve().parents[1] / "resources"
# Qwen2.5-7B's published layers, 15, 17 and 18 of 28, at their depth among 30.
LAYERS = [16, 18, 19]


class Stopwatch(Checkpoint):
    """Notes the process's CPU time at the start of training and after each step, and saves nothing."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def restore(self, *_: object) -> list[dict[str, float]]:
        self.times.append(time.process_time())
        return []

    def save_if_due(self, *_: object) -> bool:
        self.times.append(time.process_time())
        return False


def timed(training: TrainingRun, group: ProcessGroup) -> dict[str, float]:
    """An epoch is one step. The first is left out of the epoch's time, since it also sets up the optimiser."""
    stopwatch, started = Stopwatch(), time.process_time()
    _, curve = replace(training, checkpoint=stopwatch).train(group)
    epoch = (stopwatch.times[-1] - stopwatch.times[1]) / (len(curve) - 1)
    return {"set-up": stopwatch.times[0] - started, "epoch": epoch, "last loss": curve[-1]["loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--examples", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    base = model_folder(**read_yaml(RESOURCES / "catalogue.yaml")["models"]["smollm2-135m"])
    rows = pd.read_csv(RESOURCES / "demo" / "train.csv").query("label == 'harmful'").head(arguments.examples)
    examples = encode(rows.assign(prefill="").to_dict("records"), Chat(base), Targets())
    group = ProcessGroup(Runtime.choose("cpu", arguments.dtype))
    schedule = ExpertStage(epochs=2, batch_size=len(examples))
    experts = Stage("Stage 1", schedule, masks_general=True)
    objective = partial(safety_experts, top_k=2, balance_weight=schedule.balance_weight)
    with tempfile.TemporaryDirectory() as folder:
        reused = TrainingRun(
            "benchmark", base, LAYERS, 4, 2, None, 0, experts, objective, examples, Stopwatch(), Path(folder) / "x"
        )
        variants = {"reused": reused, "every pass": replace(reused, scratch=None)}
        # The first load also imports the architecture.
        replace(reused, examples=examples[:1]).train(group)
        runs = [{name: timed(training, group) for name, training in variants.items()} for _ in range(arguments.repeats)]
    medians = pd.DataFrame({name: pd.DataFrame(run[name] for run in runs).median() for name in variants})
    ratios = [run["every pass"]["epoch"] / run["reused"]["epoch"] for run in runs]
    stage = medians.loc["set-up"] + ExpertStage().epochs * medians.loc["epoch"]
    print(f"{len(examples)} examples, {sum(map(len, examples))} tokens, {arguments.dtype}; median CPU seconds")
    print(medians.to_string(float_format="{:.6f}".format))
    print(f"an epoch: {statistics.median(ratios):.2f} × faster ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"set-up and {ExpertStage().epochs} such epochs: {stage['every pass'] / stage['reused']:.2f} × faster")


if __name__ == "__main__":
    main()
