"""What the plugin does to an engine's config: it refuses what it cannot serve, and adds its check of requests."""

from typing import Any

from vllm import envs
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from upsafe.errors import UserError
from upsafe.kernels.shape import supports_expert_kernels
from upsafe.serving.vllm.installation import SCHEDULER, TOKENIZER_MODE


class BundleConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        # Imported here, so that other models do not pay for them.
        from upsafe.serving.engine import Serving
        from upsafe.serving.vllm.admission import processor_name

        if features := [name for name, is_on in _unsupported(vllm_config).items() if is_on]:
            raise UserError(f"upsafe's vLLM plugin does not support {', '.join(features)}; start it without")
        model = vllm_config.model_config
        model.logits_processors = [*(model.logits_processors or ()), processor_name(Serving.of_config(vllm_config))]


def _unsupported(config: Any) -> dict[str, object]:
    """docs/serving.md gives the reason for each."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    load_format = config.load_config.load_format
    return {
        f"quantisation ({model.quantization})": model.quantization,
        f"a quantised KV cache ({cache.cache_dtype})": cache.cache_dtype not in ("auto", "bfloat16", "float16"),
        "runtime LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size) > 1,
        "micro-batching (DBO)": parallel.use_ubatching,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "KV transfer or offloading": config.kv_transfer_config or cache.kv_offloading_size is not None,
        "another scheduler class": config.scheduler_config.scheduler_cls != SCHEDULER,
        "another tokenizer mode": model.tokenizer_mode != TOKENIZER_MODE and not model.skip_tokenizer_init,
        "prompt embeddings": model.enable_prompt_embeds,
        "sleep mode": model.enable_sleep_mode,
        f"the {load_format} load format": load_format in ("ipc_cache", "tensorizer"),
        "pooling": model.runner_type != "generate",
        "an MLP with biases, experts, or another activation than SiLU": not supports_expert_kernels(model.hf_config),
        "the Rust front end": envs.VLLM_USE_RUST_FRONTEND,
        "VLLM_RAISE_ON_LOGIT_NANS": envs.VLLM_RAISE_ON_LOGIT_NANS,
    }
