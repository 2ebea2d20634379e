"""The vLLM plugin: a bundle as a model, with τ for each request.

`release`, `serving` and `floor` can be imported anywhere. Most other modules need vLLM, and are loaded by it.
"""

from importlib.metadata import version

from upsafe.plugin.release import is_tested

ARCHITECTURE = "UpsafeForCausalLM"
SCHEDULER = "upsafe.plugin.scheduler.DialScheduler"
# vLLM chooses how to render a chat by this option.
TOKENIZER_MODE = "upsafe"


def register() -> None:
    """The entry point, which vLLM calls in every process. It adds one architecture, and touches no other."""
    if not is_tested(version("vllm")):
        return
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry

    from upsafe.plugin.config import BundleConfig

    if ARCHITECTURE not in MODELS_CONFIG_MAP:
        ModelRegistry.register_model(ARCHITECTURE, f"upsafe.plugin.model:{ARCHITECTURE}")
        MODELS_CONFIG_MAP[ARCHITECTURE] = BundleConfig
        TokenizerRegistry.register(TOKENIZER_MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
        RENDERER_REGISTRY.register(TOKENIZER_MODE, "upsafe.plugin.renderer", "ChatRenderer")
