"""The settings with which the makers' CUDA wheel of vLLM runs on a CPU. Its speed there says nothing of vLLM's."""

import os
from pathlib import Path

BLOCK_SIZE = 32
# Set this variable where the kernels are not what is tested.
LARGE_TILES = "UPSAFE_TEST_LARGE_TILES"
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    # Set and empty: vLLM then keeps Triton on, which runs its kernels and ours in the interpreter.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
OPTIONS = {
    "worker_cls": "cpu_worker.PlainTorchWorker",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**24,
    "block_size": BLOCK_SIZE,
    "enforce_eager": True,
}
