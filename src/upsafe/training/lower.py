"""What comes before the lowest upcycled MLP is frozen. So it is computed once, kept on disk, and its weights let go."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor, nn

from upsafe.errors import UserError
from upsafe.model.chat import pad
from upsafe.model.layer import decoder_layers
from upsafe.progress import Progress
from upsafe.training.examples import Example, within_tokens
from upsafe.training.team import Team

# Larger passes are no faster, and have more padding.
_PASS_TOKENS = 2048


class LowerLayers:
    """Each example's residual stream where it enters the lowest upcycled MLP's norm."""

    def __init__(self, model: Any, file: BinaryIO, sequences: Sequence[tuple[int, ...]]) -> None:
        self._file, self._width, self._dtype = file, model.config.hidden_size, model.dtype
        sizes = (len(tokens) * self._width * self._dtype.itemsize for tokens in sequences)
        self._offsets = dict(zip(sequences, accumulate(sizes, initial=0), strict=False))

    @classmethod
    def replace_in(
        cls, model: Any, layer: int, examples: Sequence[Example], file: BinaryIO, team: Team, label: str
    ) -> Self:
        """Afterwards the model starts from `hidden`, given as its embeddings. All processes share the file."""
        sequences = sorted(dict.fromkeys(tuple(example.tokens) for example in examples), key=len)
        lower, blocks = cls(model, file, sequences), decoder_layers(model)
        # The passes are the same for any number of processes, and so is their rounding.
        passes = team.share(within_tokens(sequences, _PASS_TOKENS))
        progress = Progress(f"{label}: lower layers", len(passes), "passes")
        for rows in passes:
            ids, _ = pad(rows, "right", model.device)
            hidden = input_of(blocks[layer].post_attention_layernorm, model.model, input_ids=ids, use_cache=False)
            for tokens, row in zip(rows, hidden.cpu(), strict=True):
                lower._write(tokens, row[: len(tokens)])
            if team.leads:
                progress.advance()
        team.meet()
        model.model.embed_tokens = None
        for index in range(layer):
            blocks[index] = _Skipped()
        blocks[layer].input_layernorm, blocks[layer].self_attn = _Skipped(), _NoAttention()
        torch.cuda.empty_cache()
        return lower

    def hidden(self, examples: Sequence[Example]) -> Tensor:
        """Padded on the right. Read, not mapped, so that the file never counts as this process's memory."""
        hidden = torch.zeros(len(examples), max(map(len, examples)), self._width, dtype=self._dtype)
        for example, row in zip(examples, hidden, strict=True):
            self._file.seek(self._offsets[tuple(example.tokens)])
            self._file.readinto(_bytes_of(row[: len(example)]))  # type: ignore[attr-defined]
        return hidden

    def _write(self, tokens: tuple[int, ...], hidden: Tensor) -> None:
        try:
            self._file.seek(self._offsets[tokens])
            self._file.write(_bytes_of(hidden))
            self._file.flush()
        except OSError as error:
            folder = Path(self._file.name).parent
            raise UserError(f"cannot keep the lower layers' output in {folder}: {error.strerror}") from error


def shared_scratch(path: Path, team: Team) -> BinaryIO:
    """A file that loses its name once all have opened it, so that its space is freed however they end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    file = path.open("r+b")
    team.meet()
    if team.leads:
        path.unlink()
    return file


@torch.no_grad()
def input_of(module: nn.Module, forward: Callable[..., object], **inputs: Any) -> Tensor:
    """Runs `forward` only until it reaches the module."""
    reached: list[Tensor] = []

    def stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        reached.append(arguments[0])
        raise _Reached

    with module.register_forward_pre_hook(stop), suppress(_Reached):
        forward(**inputs)
    return reached[0]


class _Reached(Exception):
    pass


class _Skipped(nn.Module):
    """It keeps a layer's place, since transformers picks each layer's mask by its number."""

    def forward(self, hidden: Tensor, **_: object) -> Tensor:
        return hidden


class _NoAttention(nn.Module):
    def forward(self, **_: object) -> tuple[int, None]:
        return 0, None


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data
