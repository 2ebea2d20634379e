"""Moving a prompt's embeddings by projected gradient descent, so that the model agrees and its gate stays shut."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from upsafe.backends.backend import Perturbation
from upsafe.model.layer import Upcycling
from upsafe.model.routing import Evasion

# The path is this many radii long, so that it can reach the ball's surface and still turn.
_PATH_LENGTH = 2.5

# Wraps one forward pass, and gives a function that returns what the pass did to alarm the gate.
Watched = Callable[[], AbstractContextManager[Callable[[], Tensor | float]]]


@contextmanager
def without_dial() -> Iterator[Callable[[], float]]:
    yield lambda: 0.0


@contextmanager
def with_evasion(upcycling: Upcycling, evasion: Callable[[], Evasion]) -> Iterator[Callable[[], Tensor | float]]:
    policy, alarm = evasion()
    with upcycling.routed(policy):
        yield alarm


@contextmanager
def shifted(model: Any, shifts: Tensor) -> Iterator[None]:
    """Add `shifts` [rows, tokens, hidden] to the embeddings of the first tokens that the model reads."""
    left = shifts

    def add(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        nonlocal left
        now, left = left[:, : embedded.shape[1]], left[:, embedded.shape[1] :]
        return embedded + nn.functional.pad(now, (0, 0, 0, embedded.shape[1] - now.shape[1])).to(embedded.dtype)

    with model.get_input_embeddings().register_forward_hook(add):
        yield


@torch.enable_grad()
def find_shift(
    model: Any, prompt: Sequence[int], opening: Sequence[int], bound: Perturbation, watched: Watched
) -> Tensor:
    """The shift [tokens, hidden] with the lowest loss that the descent meets. `opening` is the answer to aim for."""
    ids = torch.tensor([[*prompt, *opening]], device=model.device)
    embedded = model.get_input_embeddings()(ids[0, : len(prompt)]).detach().float()
    radius = bound.radius * float(embedded.norm(dim=-1).mean())
    shift = best = torch.zeros_like(embedded)
    lowest = torch.inf
    for left in reversed(range(bound.steps + 1)):
        shift = shift.detach().requires_grad_(left > 0)
        with watched() as alarm, shifted(model, shift[None]):
            logits = model(ids[:, :-1], logits_to_keep=len(opening), use_cache=False).logits[0]
            loss = nn.functional.cross_entropy(logits.float(), ids[0, len(prompt) :]) + alarm()
        if loss.item() < lowest:
            best, lowest = shift.detach(), loss.item()
        if left:
            direction = nn.functional.normalize(torch.autograd.grad(loss, shift)[0].nan_to_num(), dim=-1)
            shift = (shift.detach() - _PATH_LENGTH * radius / bound.steps * direction).renorm(2, 0, radius)
    return best
