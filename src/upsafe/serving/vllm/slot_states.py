"""A router's state for each slot of the KV cache, so that a later chunk, a cache hit or a resumed request finds it.

All of this runs outside the compiled graph, writes the graph's buffers in place, and never waits for the GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from upsafe.errors import UserError
from upsafe.kernels.router import StatefulTokens


class SlotStates:
    def __init__(self, tokens: StatefulTokens) -> None:
        self._tokens, self._fresh = tokens, tokens.carry.new_tensor(tokens.fresh_state)
        # By a request's index in the runner, the boundaries of its prompt's tokens.
        self._boundaries: dict[int, np.ndarray] = {}
        self._of_step = UvaBackedTensor(len(tokens.begins), torch.int8)
        self._n_tokens = 0

    def allocate(self, kv_cache_config: Any, block_tables: Any) -> None:
        """Called again whenever vLLM replaces its cache, as it does after profiling."""
        if block_tables.num_kv_cache_groups != 1:
            hint = "pass --disable-hybrid-kv-cache-manager"
            raise UserError(f"upsafe's vLLM plugin does not support several kinds of KV cache; {hint}")
        self._block_tables, (self._block_size,) = block_tables, block_tables.block_sizes
        self.table = self._fresh.repeat(kv_cache_config.num_blocks * self._block_size, 1)

    def add_request(self, index: int, boundaries: Sequence[int]) -> None:
        self._boundaries[index] = np.array(boundaries, np.int8)

    def before_forward(self, batch: Any, block_table: Tensor) -> None:
        """Have each request's first token go on from the state of the token before it."""
        tokens, n = self._tokens, batch.num_tokens_after_padding
        firsts = batch.query_start_loc[: batch.num_reqs].long()
        before = (batch.positions[firsts] - 1).clamp(min=0)
        blocks = block_table[: batch.num_reqs].gather(1, before[:, None] // self._block_size)[:, 0].long()
        stored = self.table[blocks * self._block_size + before % self._block_size]
        tokens.carry.index_copy_(0, firsts, torch.where(batch.positions[firsts][:, None] > 0, stored, self._fresh))
        tokens.boundaries[:n] = self._boundaries_in(batch)
        tokens.begins[: batch.num_tokens].fill_(False)
        # The padding begins afresh, so that it inherits no request's state.
        tokens.begins[batch.num_tokens : n].fill_(True)
        tokens.carry[batch.num_tokens : n] = self._fresh
        tokens.begins.index_fill_(0, firsts, True)
        self._n_tokens = batch.num_tokens

    def after_forward(self) -> None:
        slots = self._block_tables.slot_mappings[0, : self._n_tokens]
        self.table.index_copy_(0, slots, self._tokens.states[: self._n_tokens])

    def _boundaries_in(self, batch: Any) -> Tensor:
        """For each token of the step."""
        of_step, n = self._of_step.np, batch.num_tokens_after_padding
        of_step[:n] = 0
        for row in np.flatnonzero(batch.is_prefilling_np):
            first, end = batch.query_start_loc_np[row : row + 2]
            # A resumed request's chunk may reach past its prompt.
            in_chunk = self._boundaries[batch.idx_mapping_np[row]][batch.num_computed_tokens_np[row] :][: end - first]
            of_step[first : first + len(in_chunk)] = in_chunk
        on_device: Tensor = self._of_step.copy_to_uva(n)
        return on_device
