"""The vLLM plugin's entry point."""

from importlib.metadata import version

from upsafe.serving.vllm.installation import ARCHITECTURE, TOKENIZER_MODE, is_tested


def register() -> None:
    """The entry point, which vLLM calls in every process. It adds one architecture, and touches no other."""
    if not is_tested(version("vllm")):
        return
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry

    from upsafe.serving.vllm.config import BundleConfig

    if ARCHITECTURE not in MODELS_CONFIG_MAP:
        ModelRegistry.register_model(ARCHITECTURE, f"upsafe.serving.vllm.model:{ARCHITECTURE}")
        MODELS_CONFIG_MAP[ARCHITECTURE] = BundleConfig
        TokenizerRegistry.register(TOKENIZER_MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
        RENDERER_REGISTRY.register(TOKENIZER_MODE, "upsafe.serving.vllm.frontend", "ChatRenderer")
