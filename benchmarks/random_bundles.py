"""Write untrained bundles to time with whole_model.py: SafeStart, and `upsafe` with low-rank and with full experts.

PYTHONPATH=src python benchmarks/random_bundles.py FOLDER [--base MODEL_FOLDER]

Without a base, it writes a random model of Qwen2.5-7B's shapes: 15 GB, and no download.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.gate import Gate
from upsafe.dials.safestart.kernel_cases import random_gate
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting, fit_thresholds
from upsafe.dials.safestart.scores import prompt_scores
from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.model.answer_marks import AnswerMarks
from upsafe.model.base import identify_folder
from upsafe.model.bundle import Bundle, as_fitted_on
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling, decoder_layers
from upsafe.model.runtime import Runtime

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
N_EXPERTS, N_PROMPTS = 4, 199


@torch.no_grad()
def write_bundles(folder: Path, base: Path, runtime: Runtime) -> None:
    model, identity = load_model(base, runtime), identify_folder(base)
    layers = [identity.n_layers * each // 28 for each in (15, 17, 18)]
    fields = {"base": identity, "layers": sorted(set(layers)), "n_experts": N_EXPERTS, "training": {}}

    def added(rank: int | None) -> dict[str, torch.Tensor]:
        upcycling = Upcycling(model, fields["layers"], N_EXPERTS, rank)
        upcycling.initialise(0)
        for layer in upcycling.layers:
            decoder_layers(model)[layer.index].mlp = layer.general
        return dict(upcycling.added())

    for name, rank in (("upsafe-low-rank", 16), ("upsafe-full", None)):
        Bundle.create(folder / name, added(rank), routing=TemperatureRouting(), rank=rank, **fields)
    # Calibrated on random tokens, so on prompts of those it touches about the share τ.
    gate = Gate.of(layers[0], random_gate(model.config.hidden_size), runtime.device)
    prompts = torch.randint(model.config.vocab_size, (N_PROMPTS, 64)).tolist()
    scores = torch.tensor(prompt_scores(model, gate, AnswerMarks(), SafeStartRouting().smoothing, prompts))
    weights = added(16) | gate.weights() | as_fitted_on([]) | {THRESHOLDS: fit_thresholds(scores, watch=False)}
    calibration = Calibration(N_PROMPTS, 0, "", False, None, None, None, runtime.describe())
    fields |= {"routing": SafeStartRouting(calibration=calibration), "rank": 16}
    Bundle.create(folder / "safestart", weights, **fields)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", type=Path)
    arguments, here = parser.parse_args(), Runtime.choose()
    torch.manual_seed(0)
    if not arguments.base:
        with here.device:
            random_model = AutoModelForCausalLM.from_config(Qwen2Config(**QWEN_7B), dtype=torch.bfloat16)
        random_model.save_pretrained(arguments.folder / "base")
        del random_model
    write_bundles(arguments.folder, arguments.base or arguments.folder / "base", here)
