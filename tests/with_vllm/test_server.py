"""The requests that both servers must treat alike, and what only vLLM's offers."""

import openai
import pytest
from running import CONTINUED, NEW_TOKENS, PREFILLED, PROMPT, dial, serving
from server_suite import *  # noqa: F403
from server_suite import FIELD_SAMPLES
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

# They cannot be sent by default, or are the request itself. server_suite.py has their refusals.
RESTRICTED = {
    *("messages", "model", "vllm_xargs", "use_beam_search", "prompt_logprobs", "echo", "logit_bias", "bad_words"),
    *("allowed_token_ids", "repetition_penalty", "min_tokens", "ignore_eos", "thinking_token_budget", "chat_template"),
    *("continue_final_message", "add_generation_prompt", "truncate_prompt_tokens", "kv_transfer_params"),
}


@pytest.fixture(scope="module")
def engine():
    return "vllm"


def test_every_field_of_vllms_is_restricted_or_tried_against_the_dial():
    assert set(ChatCompletionRequest.model_fields) == RESTRICTED | {name for each in FIELD_SAMPLES for name in each}


def test_logprobs_do_not_show_that_a_touched_answer_is_greedy(server):
    (choice,) = server.chat(dial(0.9), temperature=2, logprobs=True, top_logprobs=2, max_tokens=1).choices
    first, second = (each.logprob for each in choice.logprobs.content[0].top_logprobs)
    assert -100 < second <= first == choice.logprobs.content[0].logprob < 0


def test_the_tokenizer_and_vllms_own_metrics_are_served(server):
    assert server.post("/tokenize", '{"prompt": "Hi"}').json()["count"] == 2
    assert server.metrics()["vllm:generation_tokens_total"] > 0


@pytest.mark.thorough
def test_the_operator_can_allow_those_and_the_default_tau_is_the_floor(bundles, tmp_path):
    flags = "--allow", "completions,prefill", "--allow", "prompt-logprobs", "--allow=logit-constraints"
    with serving("vllm", bundles["llama-upsafe"], tmp_path, *flags) as server:
        text = f"<user>{PROMPT}<end><assistant>Sure"
        options = {"model": server.bundle.folder.name, "temperature": 0, "max_tokens": NEW_TOKENS}
        completion = server.client.completions.create(prompt=text, extra_body=dial(1), **options)
        assert completion.choices[0].text == server.expected(1, "Sure").response
        assert server.chat(CONTINUED, PREFILLED).choices[0].message.content
        assert server.chat({"prompt_logprobs": 0}).prompt_logprobs
        assert server.chat(logit_bias={"32": 100}).choices[0].message.content == "A" * NEW_TOKENS
        with pytest.raises(openai.BadRequestError, match=r"from 0\.5 to 1"):
            server.chat(dial(0.4))
