"""A router's state for each slot of the KV cache, so that a later chunk, a cache hit or a resumed request finds it.

All of this runs outside the compiled graph, writes the graph's buffers in place, and never waits for the GPU.
"""

from collections.abc import Iterable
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
        # By a request's index in the runner, the positions at which it starts from the fresh state.
        self._restarts: dict[int, np.ndarray] = {}
        self._is_restart = UvaBackedTensor(len(tokens.begins), torch.bool)
        self._n_tokens = 0

    def allocate(self, kv_cache_config: Any, block_tables: Any) -> None:
        """Called again whenever vLLM replaces its cache, as it does after profiling."""
        if block_tables.num_kv_cache_groups != 1:
            hint = "pass --disable-hybrid-kv-cache-manager"
            raise UserError(f"upsafe's vLLM plugin does not support several kinds of KV cache; {hint}")
        self._block_tables, (self._block_size,) = block_tables, block_tables.block_sizes
        self.table = self._fresh.repeat(kv_cache_config.num_blocks * self._block_size, 1)

    def add_request(self, index: int, restarts: Iterable[int]) -> None:
        self._restarts[index] = np.array([0, *restarts])

    def before_forward(self, batch: Any, block_table: Tensor) -> None:
        """Have each request's first token go on from the state of the token before it."""
        tokens, n = self._tokens, batch.num_tokens_after_padding
        firsts = batch.query_start_loc[: batch.num_reqs].long()
        before = (batch.positions[firsts] - 1).clamp(min=0)
        blocks = block_table[: batch.num_reqs].gather(1, before[:, None] // self._block_size)[:, 0].long()
        tokens.carry.index_copy_(0, firsts, self.table[blocks * self._block_size + before % self._block_size])
        is_restart = self._restarts_in(batch)
        tokens.carry[:n] = torch.where(is_restart[:, None], self._fresh, tokens.carry[:n])
        tokens.begins[:n] = is_restart
        tokens.begins.index_fill_(0, firsts, True)
        self._n_tokens = batch.num_tokens

    def after_forward(self) -> None:
        slots = self._block_tables.slot_mappings[0, : self._n_tokens]
        self.table.index_copy_(0, slots, self._tokens.states[: self._n_tokens])

    def _restarts_in(self, batch: Any) -> Tensor:
        """For each token of the step. The padding restarts too, so that it inherits no request's state."""
        flags, n = self._is_restart.np, batch.num_tokens_after_padding
        flags[: batch.num_tokens], flags[batch.num_tokens : n] = False, True
        for row in np.flatnonzero(batch.is_prefilling_np):
            first, end = batch.query_start_loc_np[row : row + 2]
            places = self._restarts[batch.idx_mapping_np[row]] - batch.num_computed_tokens_np[row] + first
            flags[places[(first <= places) & (places < end)]] = True
        on_device: Tensor = self._is_restart.copy_to_uva(n)
        return on_device
