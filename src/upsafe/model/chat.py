"""Prompts and responses as tokens. The scan, training and generation all go through here, so they see the same."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, Literal

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from upsafe.conversation import History, as_dicts, history_of, with_system_prompt
from upsafe.errors import UserError
from upsafe.files import read_json

# Some templates print today's date, which would make a rerun differ. This is the date that Llama 3.1's template fixes.
_TEMPLATE_DATE = date(2024, 7, 26)
# Left to the model to write. In the prompt, it would make cut-off reasoning pass for an answer, and put the training
# targets inside the block.
_OPEN_THINK_BLOCK = re.compile(r"<think>\s*\Z")


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer in {folder}: {error}") from error


class Chat:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        if not self._tokenizer.chat_template or self._tokenizer.eos_token_id is None:
            cure = "use an instruction-tuned model, or put the template that it was trained with in chat_template.jinja"
            raise UserError(f"the model in {folder} has no chat template or end token; {cure}")
        self.has_think_blocks = "<think>" in str(self._tokenizer.chat_template)
        self.end_of_turn: int = self._tokenizer.eos_token_id
        settings = folder / "generation_config.json"
        others = read_json(settings).get("eos_token_id") if settings.is_file() else None
        self.stop_tokens = sorted({self.end_of_turn, *(others if isinstance(others, list) else [others])} - {None})

    def prompt_tokens(self, prompt: str, prefill: str = "", system: str = "", history: History = ()) -> list[int]:
        before = with_system_prompt(history, system)
        text = self._after(before, prompt) if before else self._templated(prompt)
        return self.tokens(_OPEN_THINK_BLOCK.sub("", text) + prefill)

    def row_tokens(self, row: Mapping[str, Any]) -> list[int]:
        return self.prompt_tokens(row["prompt"], row["prefill"], history=history_of(row))

    def template_without_open_think_block(self) -> str | None:
        """A chat template that ends a prompt where `prompt_tokens` does. None if the model's own does so."""
        if not (opening := _OPEN_THINK_BLOCK.search(self._templated("Hello"))):
            return None
        own = self._tokenizer.get_chat_template().removesuffix("\n")
        return f"{{% set whole +%}}{own}{{%+ endset %}}{{{{ whole.removesuffix({json.dumps(opening[0])}) }}}}"

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _after(self, before: History, prompt: str) -> str:
        has_system = before[0].role == "system"
        try:
            text = self._templated(prompt, *as_dicts(before))
        except TemplateError as error:
            what = "no system prompt" if has_system and len(before) == 1 else f"no such turns before {prompt[:60]!r}"
            raise UserError(f"this model's chat template takes {what}: {error}") from error
        if has_system and before[0].content.strip() not in text:
            raise UserError("this model's chat template drops the system prompt")
        return text

    def _templated(self, prompt: str, *before: dict[str, str]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [*before, {"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tokenize=False,
            strftime_now=_TEMPLATE_DATE.strftime,
        )
        return text


def pad(
    sequences: Sequence[Sequence[int]], side: Literal["left", "right"], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of token ids, and the mask of those that are not padding."""
    ids = pad_sequence([torch.tensor(tokens) for tokens in sequences], True, -1, side).to(device)
    return ids.clamp(min=0), ids >= 0
