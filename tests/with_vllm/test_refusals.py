"""What the engine cannot do is refused by name, and τ is never ignored."""

import asyncio
import os
import subprocess
import sys

import pytest
from answers import Both
from on_cpu import OPTIONS
from vllm import LLM, AsyncEngineArgs, EngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from upsafe.api import UserError, vllm_arguments

PROMPT = {"prompt_token_ids": [1, 2, 3]}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quantization": "fp8"}, "fp8"),
        ({"kv_cache_dtype": "fp8"}, "a quantised KV cache"),
        ({"enable_lora": True}, "runtime LoRA"),
        ({"speculative_config": NGRAM}, "speculative decoding"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        ({"enable_dbo": True}, "micro-batching"),
        ({"kv_offloading_size": 1}, "KV transfer or offloading"),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "another scheduler"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"load_format": "ipc_cache"}, "ipc_cache"),
        ({"runner": "pooling"}, "pooling"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(bundles, options, named):
    with pytest.raises(UserError, match=f"does not support .*{named}"):
        EngineArgs(**vllm_arguments(bundles["llama-safestart"].folder) | OPTIONS | options).create_engine_config()


@pytest.mark.parametrize(
    ("variable", "named"), [("VLLM_USE_RUST_FRONTEND", "Rust"), ("VLLM_RAISE_ON_LOGIT_NANS", "NANS")]
)
def test_so_is_one_that_the_environment_turns_on(bundles, monkeypatch, variable, named):
    from vllm import envs

    monkeypatch.setattr(envs, variable, True)
    with pytest.raises(UserError, match=named):
        EngineArgs(**vllm_arguments(bundles["llama-safestart"].folder), **OPTIONS).create_engine_config()


def test_vllms_own_model_class_cannot_take_the_plugins_place(bundles):
    arguments = vllm_arguments(bundles["llama-safestart"].folder) | {"model_impl": "transformers"}
    with pytest.raises(UserError, match="in place of UpsafeForCausalLM"):
        LLM(**arguments, **OPTIONS)


def test_nor_does_it_where_the_plugin_is_not_loaded(bundles):
    code = (
        "import sys, vllm, upsafe.api; vllm.EngineArgs(**upsafe.api.vllm_arguments(sys.argv[1])).create_model_config()"
    )
    command, environment = [sys.executable, "-c", code, bundles["llama-safestart"].folder], {"VLLM_PLUGINS": ""}
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode != 0
    assert "['UpsafeForCausalLM'] are not supported" in run.stderr


def test_a_request_without_a_usable_tau_is_refused_and_the_engine_goes_on(bundles, monkeypatch):
    both = Both.of(bundles["llama-safestart"])
    cases = [(None, "needs a τ"), ({"Tau": 0.5}, "needs a τ"), ({"tau": 0.001}, "needs at least 999")]
    cases += [({"tau": tau}, "from 0 to 1") for tau in (2, -0.1, float("nan"), "0.5", True, None)]
    with both.engine() as llm:
        for extra_args, reason in cases:
            with pytest.raises(VLLMValidationError, match=reason):
                llm.generate(PROMPT, SamplingParams(extra_args=extra_args))
        with pytest.raises(VLLMValidationError, match="needs n = 1"):
            llm.generate(PROMPT, SamplingParams(n=2, extra_args={"tau": 1, "return_engaged_tokens": True}))
        monkeypatch.setattr(type(llm.renderer), "get_tokenizer", lambda _: both.chat.tokenizer)
        with pytest.raises(VLLMValidationError, match="beam search"):
            llm.beam_search([PROMPT], BeamSearchParams(beam_width=2, max_tokens=2))
        both.assert_equal(llm, [both.ask("Hello", 1, length=2)])


def test_streaming_input_is_refused_and_the_engine_goes_on(bundles):
    sampling = SamplingParams(max_tokens=3, ignore_eos=True, output_kind=RequestOutputKind.DELTA, extra_args={"tau": 1})

    async def parts():
        for _ in range(2):
            yield StreamingInput(PROMPT)
            await asyncio.sleep(1)

    async def tokens(engine, prompt, name):
        return [token async for part in engine.generate(prompt, sampling, name) for token in part.outputs[0].token_ids]

    async def run():
        arguments = vllm_arguments(bundles["llama-safestart"].folder)
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, **OPTIONS, dtype="float32"))
        try:
            with pytest.raises(VLLMValidationError, match="streaming input"):
                await tokens(engine, parts(), "streamed")
            assert len(await tokens(engine, PROMPT, "plain")) == 3
        finally:
            engine.shutdown()

    asyncio.run(run())
