"""The flags of the server on transformers. Where vLLM has the same setting, they have vLLM's name. Needs no torch."""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from upsafe.errors import UserError

NF4 = "nf4"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; `upsafe serve --help` lists the options")


def parse_flags(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and the flags that only vLLM may know."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", nargs="+", default=list(filter(None, [os.environ.get("VLLM_API_KEY")])))
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--max-model-len", default="auto")
    parser.add_argument("--max-num-seqs", type=int, default=32)
    parser.add_argument("--max-queue", type=int, default=128)
    return parser.parse_known_args(flags)
