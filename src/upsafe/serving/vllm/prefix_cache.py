"""Salting the hashes of vLLM's prefix cache, so that a block is reused only where τ could not have changed it."""

import hashlib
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
