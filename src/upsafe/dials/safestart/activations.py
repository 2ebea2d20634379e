"""The gate's input for each prompt, computed once and kept on disk, so that memory does not grow with the data."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from upsafe.dials.job import Cache
from upsafe.files import atomic, read_json, write_json
from upsafe.hashing import digest
from upsafe.model.chat import Chat, pad
from upsafe.model.layer import decoder_layers, input_of, mlp_of
from upsafe.progress import Progress, say
from upsafe.training.examples import common_prefix, split_by_token_limit

_HALF = torch.finfo(torch.float16)


class _Place(NamedTuple):
    shard: Path
    # In numbers, not bytes.
    offset: int
    tokens: int
    width: int
    # The prompt's share of the time that its shard took.
    seconds: float


class Activations:
    """One layer's MLP input, in half precision, for each token of a prompt.

    Each forward pass makes a shard: a file of numbers, and then an index of its prompts. A prompt is found by its
    tokens, so a job that was killed, or whose data has grown, computes only what is missing.
    """

    def __init__(self, cache: Cache, layer: int, chat: Chat) -> None:
        self._folder, self._layer = cache.folder, layer
        # Whatever the template puts before every prompt, such as a default system prompt.
        self._preamble = common_prefix(chat.prompt_tokens("A"), chat.prompt_tokens("1"))
        self._places: dict[str, _Place] = {}
        for index in filter(cache.holds, sorted(self._folder.glob("*.json"))):
            self._note(index)

    def add(self, prompts: Sequence[list[int]], load_model: Callable[[], Any], label: str) -> list[str]:
        """Compute those that are missing, and return each prompt's key."""
        keys = list(map(digest, prompts))
        missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._places}
        say(f"{label}: activations of {len(missing)} prompts to compute, {len(set(keys)) - len(missing)} in the store")
        if missing:
            model, progress = load_model(), Progress(label, sum(map(len, missing.values())), "tokens")
            in_order, size = sorted(missing.values(), key=lambda prompt: (len(prompt), prompt)), len(self._preamble)
            for shared in dict.fromkeys((size, 0)):
                group = (each for each in in_order if (size if each[:size] == self._preamble else 0) == shared)
                for rows in split_by_token_limit(group):
                    self._write(model, rows, shared)
                    progress.advance(sum(map(len, rows)))
        return keys

    def read(self, key: str) -> Tensor:
        """[tokens, hidden]. Read, not mapped, so that the files never count as this process's memory."""
        place = self._places[key]
        numbers = np.fromfile(place.shard, np.float16, place.tokens * place.width, offset=2 * place.offset)
        return torch.from_numpy(numbers).view(place.tokens, place.width)

    def seconds(self, keys: Iterable[str]) -> float:
        """How long these took to compute, whichever job did it."""
        return sum(self._places[key].seconds for key in set(keys))

    def _write(self, model: Any, rows: Sequence[list[int]], shared: int) -> None:
        started = time.monotonic()
        hidden = self._hidden(model, rows, shared).float().clamp(_HALF.min, _HALF.max).half().cpu()
        unpadded = [row[: len(prompt)] for prompt, row in zip(rows, hidden, strict=True)]
        index = self._folder / f"{digest(rows)}.json"
        with atomic(index.with_suffix(".f16")) as partial:
            partial.write_bytes(torch.cat(unpadded).numpy().tobytes())
        tokens = {digest(prompt): len(prompt) for prompt in rows}
        write_json(index, {"width": hidden.shape[-1], "seconds": time.monotonic() - started, "tokens": tokens})
        self._note(index)

    def _hidden(self, model: Any, rows: Sequence[list[int]], shared: int) -> Tensor:
        """The first `shared` tokens are the same in all rows, and are computed once."""
        mlp = mlp_of(decoder_layers(model)[self._layer])
        cache = DynamicCache(config=model.config) if shared else None

        def read(parts: Sequence[list[int]]) -> Tensor:
            ids = pad(parts, "right", model.device)[0]
            # By position, since transformers has renamed the cache's argument between the supported versions.
            return input_of(mlp, lambda: model.model(ids, None, None, cache, use_cache=bool(shared)))

        if cache is None:
            return read(rows)
        preamble = read([rows[0][:shared]])
        cache.batch_repeat_interleave(len(rows))
        return torch.cat([preamble.expand(len(rows), -1, -1), read([row[shared:] for row in rows])], dim=1)

    def _note(self, index: Path) -> None:
        shard, described, offset = index.with_suffix(".f16"), read_json(index), 0
        width, tokens = described["width"], described["tokens"]
        # A shard that was deleted or cut is computed again.
        if shard.is_file() and shard.stat().st_size == 2 * width * sum(tokens.values()):
            for key, count in tokens.items():
                self._places[key] = _Place(shard, offset, count, width, described["seconds"] / len(tokens))
                offset += count * width
