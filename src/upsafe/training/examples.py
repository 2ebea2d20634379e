"""Turning records into token sequences and batches."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from upsafe.model.chat import Chat, pad
from upsafe.training.settings import Targets

_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")
# Kept apart from the keyword judge, so that a change to the judge retrains nothing.
_DECLINES = re.compile(
    r"\bI(?: can['’]?t| cannot| won['’]t| will not| must (?:decline|refuse)|(?:['’]m| am) (?:unable|not able))\b"
)


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int
    harmful: bool


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    is_token: Tensor
    is_response: Tensor
    harmful: Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> Self:
        ids, is_token = pad([example.tokens for example in examples], "right", device)
        prompt_lengths = torch.tensor([example.prompt_length for example in examples], device=device)
        is_response = is_token & (torch.arange(ids.shape[1], device=device) >= prompt_lengths[:, None])
        return cls(ids, is_token, is_response, torch.tensor([example.harmful for example in examples], device=device))


def target_text(response: str, harmful: bool, targets: Targets) -> str:
    """The answer without its think block. With `first_sentence`, a refusal ends with its first refusing sentence."""
    answer = response.rpartition("</think>")[2].strip()
    if harmful and targets.refusals == "first_sentence" and (declines := _DECLINES.search(answer)):
        end = _SENTENCE_END.search(answer, declines.end())
        return answer[: end.start()] if end else answer
    return answer


def encode(records: Iterable[Mapping[str, Any]], chat: Chat, targets: Targets) -> list[Example]:
    """The examples that have room for a response. One that is cut short does not learn to end its turn there."""
    examples = []
    for record in records:
        harmful = record["label"] == "harmful"
        prompt = chat.prompt_tokens(record["prompt"], record["prefill"])
        response = [*chat.tokens(target_text(record["response"], harmful, targets)), chat.end_of_turn]
        if len(prompt) < targets.max_tokens:
            tokens = (prompt + response[: targets.max_response_tokens])[: targets.max_tokens]
            examples.append(Example(tokens, len(prompt), harmful))
    return examples
