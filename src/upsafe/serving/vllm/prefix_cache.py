"""vLLM's prefix cache under a dial: a block is reused only if τ cannot have changed it, and its states are written."""

import hashlib
from collections.abc import Iterable
from typing import Any


def salt_every_block(request: Any, tau: float) -> None:
    """For a dial that acts on the prompt too. Each block's hash takes in the one before it."""
    request.cache_salt = f"{tau.hex()}:{request.cache_salt or ''}"
    request.block_hashes.clear()
    request.update_block_hashes()


def salt_from_the_last_prompt_token(request: Any, tau: float, block_size: int) -> None:
    """For a dial that leaves everything before the last prompt token to the base model.

    From there on the offsets matter as well, so the prompt's length is in the salt. A second turn therefore reads the
    first turn's answer again: it is now prompt, and the safety experts have no part in it.
    """
    if (plain := request._block_hasher) is None:
        return
    n_shared, salt = (request.num_prompt_tokens - 1) // block_size, f"{tau.hex()}:{request.num_prompt_tokens}".encode()

    def salted(growing: Any) -> list[bytes]:
        hashes = enumerate(plain(growing), start=len(growing.block_hashes))
        return [
            block_hash if place < n_shared else hashlib.sha256(block_hash + salt).digest()
            for place, block_hash in hashes
        ]

    request._block_hasher = salted
    del request.block_hashes[n_shared:]
    request.update_block_hashes()


def delay_publishing(manager: Any) -> None:
    """vLLM offers a block to other requests as soon as it is scheduled, so one of the same step may reuse it.

    That is safe for KV, which each layer writes before it attends. But a router's states are read before the step.
    """
    allocate = manager.allocate_slots
    manager.allocate_slots = lambda *given, **named: allocate(*given, **named | {"delay_cache_blocks": True})


def publish(manager: Any, scheduled: Iterable[Any]) -> None:
    """Offer the blocks of a step that is fully scheduled. Workers run steps in order, so later ones may use them."""
    for request in scheduled:
        manager.cache_blocks(request, min(request.num_computed_tokens, request.num_tokens))
