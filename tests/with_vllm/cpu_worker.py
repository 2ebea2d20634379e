"""vLLM's CPU worker, with plain torch in place of the four compiled functions that the CUDA wheel lacks.

The runner, scheduler and prefix cache are the ones that a GPU uses.
"""

import os

import torch
from on_cpu import LARGE_TILES
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class PlainTorchWorker(CPUWorker):
    pass


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size, is_real = key_cache.shape[2], slots >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[is_real] // size, :, slots[is_real] % size] = new[: len(slots)][is_real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts = query_start_loc.tolist()
    for blocks, length, start, end in zip(block_table, seq_lens.tolist(), starts, starts[1:], strict=False):
        used = blocks[: -(-length // key_cache.shape[2])]
        key, value = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
# Its Triton kernel does not run in the interpreter.
topk_topp_sampler.apply_top_k_top_p_triton = lambda logits, k, p, *_, **__: topk_topp_sampler.apply_top_k_top_p_pytorch(
    logits, k, p
)

if os.environ.get(LARGE_TILES):
    from upsafe.kernels import full, low_rank, narrow, router, tiles

    # The interpreter's time goes by the number of programs, and hardly by their size.
    router._TOKENS = narrow.TOKENS = full._COMBINED_TOKENS = low_rank._SUMMED["TOKENS"] = 256
    router._DEPTH = full._COMBINED_COLUMNS = 64
    low_rank._SUMMED |= {"CHUNK": 64, "PARTS": 2}
    tiles._chosen_once = lambda _: {"few": tiles.Tiles(32, 128, 64, 4, 2), "many": tiles.Tiles(256, 128, 64, 4, 2)}
