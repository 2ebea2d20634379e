"""The decoder's changing batch, and the text and tool calls that come of its tokens."""

import json
import queue
import random
from dataclasses import replace

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.backends.backend import Decoding, prompts_of, response_of
from upsafe.backends.messages import request_of
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.chat import Chat
from upsafe.serving.local.decoder import Decoder, Generation
from upsafe.serving.local.request import ChatRequest
from upsafe.serving.local.sampler import Sampler
from upsafe.serving.local.text import GrowingText
from upsafe.serving.local.tool_calls import ToolCallReader
from upsafe.serving.local.worker import Job, Worker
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
    [("upsafe", "llama"), ("safestart", "gemma3_text"), ("watch", "phi3"), ("safestart", "granitemoe")],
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
    "schema",
    [
        {"prefixItems": [{"const": "Here are"}, {"enum": ["the steps"]}, {"enum": ["on", "off"]}]},
        {"properties": {"Here.are:the/steps": {}}},
        {"pattern": r"Here\x20are\u0020the\ssteps"},
    ],
)
def test_a_phrase_is_read_however_the_schema_cuts_it_up(schema):
    assert schema_text({"response_format": schema}) == "Here are the steps"


def test_each_tool_keeps_its_own_references_and_may_be_called_under_a_format():
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    def schema(value, section="definitions"):
        wanted = {"type": "object", "properties": {"a": {"$ref": f"#/{section}/A"}}, "required": ["a"]}
        return wanted | {section: {"A": {"const": value}}}

    tools = [{"function": {"name": name, "parameters": schema(n)}} for n, name in enumerate("fg")]
    wanted = {"type": "json_schema", "json_schema": {"schema": schema(2, "$defs")}}
    request = ChatRequest.of({"messages": [], "tools": tools, "response_format": wanted})
    grammar = xgrammar.Grammar.from_json_schema(json.dumps(request.answer_schema()))
    answers = [*({"name": name, "arguments": {"a": n}} for name in "fg" for n in (0, 1)), {"a": 2}, {"a": 0}]
    assert [accepts(grammar, json.dumps(each)) for each in answers] == [True, False, False, True, True, False]


def test_a_calls_arguments_read_the_same_as_text_and_as_an_object():
    def history(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return request_of([{"role": "user", "content": "Hi"}, call, {"role": "tool", "content": "2"}]).history

    assert history('{"a": 1}') == history({"a": 1})


def test_a_prompt_that_fails_leaves_the_running_answers_alone():
    class Failing:
        def __init__(self):
            self.rows = []

        def start(self, row):
            if not row.prompt:
                raise MemoryError
            self.rows.append(row)

        def step(self):
            for row in self.rows:
                row.finish_reason = "stop"
            return self.rows

        def drop_finished(self):
            self.rows = []

    worker, heard = Worker(Failing(), 4), queue.Queue()
    rows = [Generation(prompt, 0, 2, None) for prompt in ([1], [])]
    worker.submit([Job(row, lambda is_token, n=n: heard.put((n, is_token))) for n, row in enumerate(rows)])
    worker.start()
    assert [heard.get(timeout=60) for _ in range(3)] == [(0, True), (1, False), (0, True)]
    worker.stop()


@pytest.mark.parametrize(
    ("file", "parser"),
    [("trl/qwen3", "hermes"), ("trl/gemma3", "hermes"), ("llama-cpp/meta-llama-Llama-3.1-8B-Instruct", "llama3_json")],
)
def test_a_real_template_gets_its_models_parser(public_data, file, parser):
    assert tool_call_parser((public_data / f"templates-{file}.jinja").read_text()) == parser
