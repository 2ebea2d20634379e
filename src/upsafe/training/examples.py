"""Turning records into token sequences and batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from upsafe.model.chat import Chat, pad
from upsafe.training.settings import Targets
from upsafe.training.targets import target_text


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    prompt_length: int
    harmful: bool

    @property
    def n_routed_tokens(self) -> int:
        return len(self.tokens)

    @property
    def n_response_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    def __len__(self) -> int:
        return len(self.tokens)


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
