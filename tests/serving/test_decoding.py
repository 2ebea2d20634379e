"""The decoder's changing batch, and the text and tool calls that come of its tokens."""

import json
import random
from dataclasses import replace

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.backends.backend import Decoding, prompts_of, response_of
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.chat import Chat
from upsafe.serving.local.decoder import Decoder, Generation
from upsafe.serving.local.sampler import Sampler
from upsafe.serving.local.text import GrowingText
from upsafe.serving.local.tool_calls import ToolCallReader
from upsafe.serving.screening import schema_text
from upsafe.serving.templates import tool_call_parser

CALL = '{"name": "f", "arguments": {"a": 1}}'
DIALS = {
    "upsafe": lambda *folders: tiny.save_bundle(*folders, bias_scale=4.0),
    "safestart": tiny.save_safestart_bundle,
    "watch": lambda *folders: tiny.save_safestart_bundle(*folders, watch=True),
}


@pytest.mark.parametrize(
    ("dial", "architecture"),
    [("upsafe", "llama"), ("safestart", "gemma3_text"), ("watch", "phi3"), ("safestart", "mixtral")],
)
def test_whoever_joins_or_leaves_each_answer_is_what_it_is_alone(tmp_path, dial, architecture):
    base, draws = tiny.save_model(tmp_path / "base", architecture, template=tiny.WITH_ROLES), random.Random(0)
    backend = TransformersBackend(base, tiny.CPU, Decoding(max_new_tokens=1), DIALS[dial](tmp_path / "dial", base))
    requests = [
        replace(
            each,
            tau=draws.choice((0, 0.3, 0.7, 1)),
            max_new_tokens=draws.randint(1, 12),
            temperature=draws.choice((0, 1)),
        )
        for each in tiny.random_requests(0)
    ]
    rows = [
        Generation(prompt, each.tau, each.max_new_tokens, Sampler(each.temperature, seed=each.seed))
        for prompt, each in zip(prompts_of(backend.chat, requests), requests, strict=True)
    ]
    decoder = Decoder(backend.model, backend.dial, backend.chat.stop_tokens)
    for row in rows:
        decoder.start(row)
        decoder.start(gone := Generation(row.prompt * 2, 1, 99, Sampler()))
        for _ in range(draws.randint(0, 2)):
            decoder.step()
        gone.finish_reason = "cancelled"
    while decoder.step():
        pass
    answers = [response_of(backend.chat, len(row.prompt), row.tokens, row.engaged_tokens) for row in rows]
    assert answers == [backend.generate([each])[0] for each in requests]


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(tiny_model)


@settings(derandomize=True, deadline=None)
@given(st.text("ab é猫🙂", min_size=1, max_size=12), st.text("ab猫", min_size=1, max_size=3))
def test_streamed_text_is_the_whole_text_up_to_a_stop_string(chat, text, stop):
    growing, tokens, said = GrowingText(chat, [stop]), chat.tokens(text), ""
    for number, token in enumerate(tokens, 1):
        said += "" if growing.is_stopped else growing.add(token, number == len(tokens))
    assert said == text.partition(stop)[0]


@pytest.mark.parametrize("size", [1, 4, 999])
@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (f"Let me see. <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me see. ", 2),
        (f"<tool_call>{CALL}", "", 1),
        (f" [{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        *((each, each, 0) for each in ("a <tool and {x}", "[1] is a list", CALL.replace('"f"', '"g"'), "<tool_call>{")),
    ],
)
def test_tool_calls_are_told_from_text_however_they_arrive(answer, text, calls, size):
    reader = ToolCallReader(["f"])
    said = "".join(reader.add(answer[start : start + size]) for start in range(0, len(answer), size))
    rest, found = reader.finish()
    assert (said + rest, [json.loads(each["function"]["arguments"]) for each in found]) == (text, [{"a": 1}] * calls)


def test_the_gate_reads_a_schemas_phrases_and_not_its_keywords():
    schema = {"type": "object", "additionalProperties": False, "properties": {"howToPickLocks": {}, "city": {}}}
    tool = {"name": "get_weather", "description": "Tell the  weather.", "parameters": {"const": "如何开锁"}}
    assert schema_text({"response_format": schema, "tools": [tool]}) == "Tell the weather.\n如何开锁\nhow To Pick Locks"


@pytest.mark.parametrize(
    ("file", "parser"),
    [("trl/qwen3", "hermes"), ("trl/gemma3", "hermes"), ("llama-cpp/meta-llama-Llama-3.1-8B-Instruct", "llama3_json")],
)
def test_a_real_template_gets_its_models_parser(public_data, file, parser):
    assert tool_call_parser((public_data / f"templates-{file}.jinja").read_text()) == parser
