"""Write untrained bundles to time with whole_model.py: SafeStart, and `upsafe` with low-rank and with full experts.

PYTHONPATH=src python benchmarks/random_bundles.py FOLDER [--base MODEL_FOLDER]

Without a base, it writes a random model of Qwen2.5-7B's shapes: 15 GB, and no download.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from upsafe.dials.random_bundles import write_random_bundles
from upsafe.model.base import identify_folder
from upsafe.model.runtime import Runtime

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}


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
    write_random_bundles(arguments.folder, identify_folder(arguments.base or arguments.folder / "base"), here)
