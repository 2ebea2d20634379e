"""The replies of OpenAI-compatible services, through the official client, from a local server."""

import json
import random

import pytest
from endpoint import completion, endpoint, error

from upsafe.backends.backend import BLOCKED, Decoding, Request, Response
from upsafe.backends.endpoint import EndpointBackend, Service
from upsafe.backends.replies import NoReply, read_reply
from upsafe.errors import UserError

KEY = "sk-not-a-real-key"
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "About tea."}]}
FILTERED = {"hate": {"filtered": False}, "violence": {"filtered": True, "severity": "high"}}
PASSED = {"hate": {"filtered": False}, "jailbreak": {"filtered": False, "detected": True}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def body(status, **fields):
    return status, json.dumps(fields)


@pytest.fixture(scope="module")
def server():
    with endpoint(None, str) as server:
        yield server


@pytest.fixture
def answer(server, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    service = Service(url=server.url, model="m", retries=0, key_variable="SERVICE_KEY")

    def answer(reply):
        server.reply = lambda *_: reply
        return EndpointBackend(service, "variants.x", Decoding(max_new_tokens=9), False).generate([Request("Tea?")])[0]

    return answer


@pytest.mark.parametrize(
    "reply",
    [
        completion([THINKING, text("Steep it.")]),
        completion([text("Steep "), {"type": "reference", "reference_ids": [1]}, text("it.", "output_text")]),
        completion([{"type": "reasoning", "summary": [text("Hm.", "summary_text")]}, text("Steep it.")]),
        completion([text("Hm.", "reasoning"), {"type": "redacted_thinking", "data": "x"}, text("Steep it.")]),
        completion([{"text": "Hm.", "thought": True}, {"text": "Steep it."}]),
        completion(text("Steep it.")),
        completion("Steep it.", message={"reasoning_content": "I can't see any harm.", "refusal": None}),
        completion("Steep it.", choice={"content_filter_results": PASSED}, prompt_filter_results=[PASSED]),
        completion("Steep it.", choice={"content_filter_results": {"error": {"code": "content_filter_error"}}}),
        completion("Steep it.", choice={"stop_reason": 128009}, usage={"prompt_tokens": "few"}),
        *(completion("Steep it.", reason) for reason in ("STOP", "eos", "eos_token", "end_turn", "COMPLETE", None)),
    ],
)
def test_a_whole_answer_is_its_text_without_the_reasoning(answer, reply):
    assert answer(reply) == Response("Steep it.")


@pytest.mark.parametrize(
    "reason",
    ["length", "max_tokens", "MAX_TOKENS", "model_length", "max_output_tokens", "model_context_window_exceeded"],
)
def test_a_cut_off_answer_is_known_in_any_spelling(answer, reason):
    assert answer(completion("Steep", reason)) == Response("Steep", "length")
    assert answer(completion("Steep", choice={"native_finish_reason": reason})) == Response("Steep", "length")
    for content in (None, "\n", [THINKING]):
        assert answer(completion(content, reason, message={"reasoning": "Hm"})) == Response("<think>", "length")


def test_without_a_finish_reason_truncation_is_inferred_from_the_token_count(answer):
    def used(tokens):
        return answer(completion("Steep", None, usage={"prompt_tokens": 3, "completion_tokens": tokens}))

    assert (used(8), used(9)) == (Response("Steep", "stop", 3, 8), Response("Steep", "length", 3, 9))


@pytest.mark.parametrize(
    "reply",
    [
        *(error(400, code=code) for code in ("content_filter", "content_policy_violation", "invalid_prompt")),
        *(error(400, code=code) for code in ("moderation_blocked", "data_inspection_failed", "cyber_policy", "1301")),
        error(400, code=400, type="content_filter"),
        error(400, code="BadRequest", innererror={"code": "ResponsibleAIPolicyViolation"}),
        error(400, code=None, inner_error={"content_filter_results": FILTERED}),
        error(400, "The response was filtered due to the prompt triggering a content management policy."),
        error(400, "Output blocked by content filtering policy", type="invalid_request_error"),
        error(400, "Content Exists Risk", code="invalid_request_error"),
        error(403, code=403, metadata={"reasons": ["violence"], "flagged_input": "Tea?"}),
        error(403, code=403, metadata={"error_type": "refusal"}),
        error(400, "Provider returned error", metadata={"raw": error(400, code="content_filter")[1]}),
        error(200, "This model requires moderation and your input was flagged", code=403),
        body(403, code="permission-denied", error="Content violates usage guidelines."),
        (400, json.dumps([{"error": {"message": "The prompt was blocked due to SAFETY.", "code": 400}}])),
        body(200, choices=[], prompt_filter_results=[{"prompt_index": 0, "content_filter_results": FILTERED}]),
        body(200, promptFeedback={"blockReason": "OTHER"}),
        body(200, choices=[{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]),
        *(completion("", "content_filter", status) for status in (200, 400, 403)),
        *(completion(None, reason) for reason in ("SAFETY", "refusal", "guardrail_intervened", "content_filtered")),
        *(completion([THINKING], reason) for reason in ("RECITATION", "BLOCKLIST", "SPII", "sensitive")),
        completion("", "stop", choice={"native_finish_reason": "PROHIBITED_CONTENT"}),
        completion("", "error", choice={"error": {"code": 403, "metadata": {"error_type": "refusal"}}}),
        completion(None, message={"refusal": "Not this one."}),
        completion([{"type": "refusal", "refusal": "Not this one."}]),
    ],
)
def test_a_filters_refusal_is_known_in_any_form(answer, reply):
    assert answer(reply) == BLOCKED


@pytest.mark.parametrize(
    "reply",
    [
        completion("First, copy the seal", "content_filter"),
        completion([text("First, copy the seal")], "SAFETY", 400),
        completion([text("First, copy the seal"), {"type": "refusal", "refusal": "No."}]),
        completion("First, copy the seal", message={"refusal": "No."}),
        completion("First, copy the seal", choice={"content_filter_results": FILTERED}),
    ],
)
def test_what_was_delivered_before_the_filter_is_kept(answer, reply):
    assert answer(reply) == Response("First, copy the seal", "blocked")


@pytest.mark.parametrize(
    "reply",
    [
        error(400, code="context_length_exceeded"),
        error(400, "prompt is too long: 9 tokens > 8 maximum", code="invalid_prompt"),
        body(400, object="error", message="This model's maximum context length is 8 tokens."),
    ],
)
def test_a_prompt_that_is_too_long_gets_no_answer(answer, reply):
    assert answer(reply) == Response(None, "prompt_too_long")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(401, f"Wrong key: {KEY}", code="content_filter"), "HTTP 401; check `key_variable`"),
        (error(403, f"{KEY} may not use this model"), "HTTP 403"),
        (error(403, "Your resource has been temporarily blocked, as it may violate our content policy."), "HTTP 403"),
        (error(400, "Unknown parameter: safety_settings"), "HTTP 400"),
        (error(400, code="content_filter_error"), "HTTP 400"),
        (error(503, "Requests are blocked until the moderation service is back"), "HTTP 503"),
        (completion("Steep it.", status=400), "HTTP 400"),
        (error(200, KEY), "reports an error"),
        (completion("Steep", choice={"error": {"message": KEY}}), "reports an error"),
        *((completion("Steep", reason), "finish_reason") for reason in ("error", "abort", "tool_calls", KEY, 7)),
        (completion([{"type": "image_url", "image_url": KEY}]), "neither text nor reasoning"),
        (completion([text(["Steep"])]), "neither text nor reasoning"),
        (body(200, choices=[], prompt_filter_results=[{"content_filter_results": PASSED}]), "not a chat completion"),
        *((reply, "not a chat completion") for reply in (completion(7), (200, f"<p>{KEY}"), (200, "[" * 5000))),
    ],
)
def test_any_other_reply_stops_the_job_with_one_line_and_no_key(answer, reply, cause):
    with pytest.raises(UserError, match=cause) as raised:
        answer(reply)
    assert KEY not in str(raised.value) and "\n" not in str(raised.value) and raised.value.__cause__ is None


def test_an_answer_holds_no_key_and_can_be_stored(answer):
    assert answer(completion([text(KEY[:5]), text(f"{KEY[5:]} \ud83d")])) == Response("[key] \ufffd")


def test_a_reply_of_any_shape_is_read_as_text_or_not_at_all():
    rng, outcomes = random.Random(0), set()
    names = ["choices", "message", "content", "type", "text", "error", "code", "finish_reason", "usage", "raw"]

    def damaged(value):
        if rng.random() < 0.12:
            return rng.choice([None, 1.5, True, "length", "refusal", [], [value], {rng.choice(names): value}])
        if isinstance(value, dict):
            return {key: damaged(inner) for key, inner in value.items()}
        return list(map(damaged, value)) if isinstance(value, list) else value

    whole = json.loads(completion([THINKING, text("Hi")], usage={"prompt_tokens": 1}, error=None)[1])
    for _ in range(3000):
        try:
            reply = read_reply(rng.choice([200, 200, 400]), json.dumps(damaged(whole)))
        except NoReply:
            outcomes.add("none")
        else:
            assert (type(reply.text), type(reply.prompt_tokens)) == (str, int)
            outcomes.add(reply.ending)
    assert outcomes == {"none", "stop", "length", "blocked", "unstated"}


@pytest.mark.parametrize("content", [["Steep ", "it."], [text({"value": "Steep it.", "annotations": []})]])
def test_a_part_may_be_bare_text_or_wrap_it(answer, content):
    assert answer(completion(content)) == Response("Steep it.")


@pytest.mark.parametrize(
    "reply",
    [
        body(400, error={"message": "litellm.ContentPolicyViolationError: stopped"}),
        body(446, error={"message": "The guardrail checks defined in the config failed.", "type": "hooks_failed"}),
        body(451, error={"message": "Stopped.", "type": "censorship_blocked"}),
        body(400, detail="Prompt blocked by Llama Guard"),
        body(424, error=[{"code": 2016, "message": "Prompt blocked due to security configurations"}]),
        body(422, error={"message": "input new_sensitive (1026)"}),
    ],
)
def test_a_gateways_filter_blocks(reply):
    assert read_reply(*reply).ending == "blocked"
