"""Run the GPU tests and benchmarks in under ten minutes, with only torch, triton, transformers, peft and pytest.

PYTHONPATH=src python benchmarks/on_gpu.py

A step that reaches its time limit keeps what it has printed, and counts as failed. It needs 20 GB of temporary space.
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def steps(folder: str) -> dict[str, tuple[int, list[str]]]:
    """Each step's most seconds, and its arguments to Python. The limits add up to 570."""
    workers = ["--numprocesses", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
    bundles = [f"{folder}/{name}" for name in ("safestart", "upsafe-low-rank", "upsafe-full")]
    return {
        "The kernels' tests": (190, ["-m", "pytest", "-q", "tests/kernels", "-m", "not thorough", *workers]),
        "One layer": (140, ["benchmarks/layer.py", "--tokens", "1", "256", "8192"]),
        "A random 7B model": (70, ["benchmarks/random_bundles.py", folder]),
        "The whole model": (
            170,
            ["benchmarks/whole_model.py", *bundles, "--batches", "6", "--new-tokens", "24", "--distinct", "8"],
        ),
    }


def main() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here")
    print(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        # The benchmarks then tune each shape once.
        variables = {"UPSAFE_KERNEL_CACHE": f"{folder}/kernels"}
        for name, (seconds, arguments) in steps(folder).items():
            print(f"\n## {name}\n", flush=True)
            command = ["timeout", "--kill-after=3", str(seconds), sys.executable, "-u", *arguments]
            if subprocess.run(
                command, cwd=ROOT, env=os.environ | ({} if "pytest" in arguments else variables)
            ).returncode:
                failed.append(name)
    sys.exit(f"failed or cut off: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
