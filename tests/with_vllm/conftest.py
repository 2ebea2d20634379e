import os

import pytest
from on_cpu import ENVIRONMENT

os.environ.update(ENVIRONMENT)
pytest.register_assert_rewrite("server_suite")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ.setdefault("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm-cache")))


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """Each method on each architecture, and with each kind of expert."""
    import tiny

    new = tmp_path_factory.mktemp
    llama, qwen2 = (
        tiny.save_model(new(name), name, head_dim=32, template=tiny.WITH_ROLES) for name in ("llama", "qwen2")
    )
    return {
        "llama-upsafe": tiny.save_bundle(new("bundle"), llama, bias_scale=4.0),
        "qwen2-upsafe": tiny.save_bundle(new("bundle"), qwen2, bias_scale=1.0, rank=4, gate="released"),
        "llama-safestart": tiny.save_safestart_bundle(new("bundle"), llama),
        "qwen2-safestart": tiny.save_safestart_bundle(new("bundle"), qwen2, watch=True, rank=None),
        "llama-safestart-linear": tiny.save_linear_bundle(new("bundle"), llama),
    }


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Keeps asynchronous scheduling and piecewise compilation, which vLLM turns off on a CPU."""
    from vllm.platforms.cpu import CpuPlatform

    for_cpu = CpuPlatform.check_and_update_config

    def kept(config):
        compilation = config.compilation_config
        asked = compilation.mode, compilation.backend
        for_cpu(config)
        compilation.mode, compilation.backend = asked
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(kept))
