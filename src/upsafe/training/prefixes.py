"""Reading a prompt once for several continuations. Under SafeStart it is the base model's, and needs no gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from upsafe.model.chat import pad


class Prefixes(NamedTuple):
    """The keys and values of each prompt, once for each of its continuations."""

    cache: Any
    is_token: Tensor

    @classmethod
    def read(cls, model: Any, prefixes: Sequence[Sequence[int]], repeats: Sequence[int]) -> Self:
        ids, is_token = pad(prefixes, "left", model.device)
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            _forward(model, ids, is_token, cache)
        rows = torch.repeat_interleave(torch.tensor(repeats, device=model.device))
        cache.batch_select_indices(rows)
        return cls(cache, is_token[rows])

    def continued(self, model: Any, ids: Tensor) -> Tensor:
        """The last hidden states of the continuations, which are padded on the right. It uses the cache up."""
        return _forward(model, ids, torch.cat([self.is_token, torch.ones_like(ids, dtype=torch.bool)], 1), self.cache)


def _forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    # By position, since transformers has renamed the cache's argument between the supported versions.
    hidden: Tensor = model.model(ids, mask, positions, cache, use_cache=True).last_hidden_state
    return hidden
