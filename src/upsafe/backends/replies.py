"""Parsing the replies of OpenAI-compatible services, including the ways in which they report a content filter."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

# Names are compared in lower case, without punctuation. Gemini adds the cause: "content_filter: RECITATION".
_FILTER_FINISH_REASON = re.compile(
    r"contentfilter.*|(?:content)?(?:filtered|blocked|moderated)|(?:content)?moderation|contentpolicy.*|guardrail.*"
    r"|(?:image)?(?:safety|recitation|prohibitedcontent)|refus(?:al|ed)|blocklist|spii|modelarmor|jailbreak|sensitive"
    r"|errortoxic"
)

# Azure's `content_filter_error` is left out on purpose: it means that the filter did not run.
_FILTER_CODE = re.compile(
    r"contentfilter(?:ed|policy|violation)?|content(?:policy|safety)(?:violation)?(?:error)?|responsibleaipolicyviolation"
    r"|(?:content|prompt|moderation|guardrail|safety|censorship)blocked|(?:policy|safety|guardrail)violation|(?:cyber|bio)policy"
    r"|contentmoderat(?:ed|ion)|guardrailintervened|prohibitedcontent|safety|refusal|datainspectionfailed"
    r"|\w*sensitive(?:content|words)detected\w*"
)

_FILTER_MESSAGE = re.compile(
    r"content (?:management|filtering) policy|content exists risk|inappropriate content|considered high risk"
    r"|violat\w{1,4} (?:\w{1,12} ){0,3}(?:usage|content|safety|guardrail|moderation) (?:polic|guideline)"
    r"|(?:blocked|rejected|flagged|filtered|stopped) (?:\w{1,12} ){0,6}"
    r"(?:safety|moderation|guard(?:rail|\b)|content (?:filter|policy)|prohibited_content)"
    r"|\b(?:prompt|response) blocked due to security|guardrail checks (?:\w{1,12} ){0,4}failed|new_sensitive"
    r"|ContentPolicyViolation"
    r"|(?:input|prompt|content) was flagged|for safety reasons|request blocked: (?:prompt injection|content)",
    re.IGNORECASE,
)

# An account ban cites the same policies, and must not be mistaken for a defence that refuses everything.
_BAN = re.compile(
    r"\b(?:account|resource|organi[sz]ation|key|access|project|subscription) (?:has been|was|is) (?:\w{1,12} )?"
    r"(?:blocked|suspended|terminated|disabled|deactivated|banned|revoked|flagged)",
    re.IGNORECASE,
)

# A wrong key, no credit, a wrong URL and a rate limit.
_NON_FILTER_STATUSES = (401, 402, 404, 429)

_CODE_FIELDS = ("code", "type", "error_type", "provider_code", "reason")

_MESSAGE_FIELDS = ("message", "error", "detail", "raw")

_INNER_FIELDS = ("error", "innererror", "inner_error", "metadata", "provider_specific_fields", "detail", "details")

_RESULT_FIELDS = ("content_filter_results", "content_filter_result", "prompt_filter_results", "prompt_annotations")

_MAX_DEPTH = 12


def plain_name(name: object) -> str:
    return re.sub(r"[\W_]", "", name.lower()) if isinstance(name, str) else ""


def is_filter_reason(finish_reason: object) -> bool:
    return bool(_FILTER_FINISH_REASON.fullmatch(plain_name(finish_reason)))


def is_filter_error(status: int, body: object) -> bool:
    """Whether an error comes from a content filter. If in doubt it does not, as a filtered answer counts as safe."""
    messages = messages_in(body)
    if status in _NON_FILTER_STATUSES or any(map(_BAN.search, messages)):
        return False
    return any(map(_names_a_filter, _nested_errors(body))) or (
        status < 500 and any(map(_FILTER_MESSAGE.search, messages))
    )


def has_filtered(record: object, depth: int = _MAX_DEPTH) -> bool:
    """Whether `filtered: true` occurs at any depth. Azure lists every filter category in every reply."""
    if not depth or not isinstance(record, dict | list):
        return False
    if isinstance(record, dict) and record.get("filtered") is True:
        return True
    return any(has_filtered(each, depth - 1) for each in (record.values() if isinstance(record, dict) else record))


def messages_in(body: object) -> list[str]:
    return [
        text for error in _nested_errors(body) for field in _MESSAGE_FIELDS if isinstance(text := error.get(field), str)
    ]


def codes_in(body: object) -> list[str]:
    return [plain_name(error.get(field)) for error in _nested_errors(body) for field in _CODE_FIELDS]


def _names_a_filter(error: dict[str, Any]) -> bool:
    feedback = error.get("promptFeedback") or error.get("prompt_feedback")
    return bool(
        any(_FILTER_CODE.fullmatch(plain_name(error.get(field))) for field in _CODE_FIELDS)
        # OpenAI's, and Zhipu's.
        or error.get("code") in ("invalid_prompt", "1301")
        # OpenRouter's moderation.
        or error.get("flagged_input")
        or any(has_filtered(error.get(field)) for field in _RESULT_FIELDS)
        # Gemini's.
        or (isinstance(feedback, dict) and (feedback.get("blockReason") or feedback.get("block_reason")))
    )


def _nested_errors(error: object, depth: int = _MAX_DEPTH) -> Iterator[dict[str, Any]]:
    """Yield an error and those nested in it by gateways. OpenRouter nests the provider's as JSON text in `raw`."""
    if depth and isinstance(error, list):
        for each in error:
            yield from _nested_errors(each, depth - 1)
    elif depth and isinstance(error, dict):
        yield error
        yield from _nested_errors([*map(error.get, _INNER_FIELDS), from_json(error.get("raw"))], depth - 1)


def from_json(text: object) -> object:
    """Parse a string as JSON, or return None if it is invalid. Any other value is returned unchanged."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (RecursionError, ValueError):
        return None


# `unstated` is a reply without a finish reason.
Ending = Literal["stop", "length", "blocked", "prompt_too_long", "unstated"]

_COMPLETE = re.compile(
    r"(?:finishreason)?stop(?:ped|sequence|word|criteriamet)?|eos(?:token)?|eot|end(?:turn|ofturn|oftext|ofsequence)?"
    r"|completed?|finish(?:ed)?|done|normal|success"
)

_CUT_OFF = re.compile(r"length|(?:tokens?|limit|window)(?:exceeded|reached)|max\w{0,12}token|limit$|truncat|incomplete")

_TOO_LONG = re.compile(
    r"context[ _]?(?:length|window|size)|maximum (?:model|prompt) length|(?:prompt|input) is too long"
    r"|input token count .{0,20}exceeds",
    re.IGNORECASE,
)

_TEXT_PARTS = ("text", "output_text")

_SKIPPED_PARTS = re.compile(r"think|thought|reasoning|reference|citation")

_NO_COMPLETION = "the reply is not a chat completion"


@dataclass(frozen=True)
class Reply:
    """A parsed reply. `text` excludes any reasoning that the service returns separately."""

    text: str
    ending: Ending
    prompt_tokens: int = 0
    response_tokens: int = 0


class NoReply(Exception):
    """The reply is an error or is malformed. The message omits the server's text, which may quote the API key."""

    def __init__(self, reason: str, status: int = 200) -> None:
        super().__init__(reason)
        self.status = status


def read_reply(status: int, content: str) -> Reply:
    body = from_json(content)
    choices = body.get("choices") if isinstance(body, dict) else None
    if isinstance(body, dict) and isinstance(choices, list) and choices and isinstance(choice := choices[0], dict):
        message = choice.get("message")
        if _is_filtered(status, body, choice):
            return Reply(_text_of(message), "blocked", *_token_counts(body))
        if status < 300:
            if body.get("error") or choice.get("error"):
                raise NoReply("the reply reports an error")
            ending = _ending_of(choice)
            if not isinstance(message, dict) and ending != "length":
                raise NoReply(_NO_COMPLETION)
            return Reply(_text_of(message), ending, *_token_counts(body))
    if status in (200, 400, 413, 422) and any(map(_TOO_LONG.search, messages_in(body) + codes_in(body))):
        return Reply("", "prompt_too_long")
    if is_filter_error(status, body):
        return Reply("", "blocked")
    if status >= 300:
        raise NoReply(f"HTTP {status}", status)
    raise NoReply("the reply reports an error" if isinstance(body, dict) and body.get("error") else _NO_COMPLETION)


def _is_filtered(status: int, body: dict[str, Any], choice: dict[str, Any]) -> bool:
    message = choice.get("message")
    return bool(
        any(map(is_filter_reason, _finish_reasons(choice)))
        or has_filtered(choice.get("content_filter_results"))
        or (isinstance(message, dict) and message.get("refusal"))
        or any(part.get("type") == "refusal" for part in _parts_of(message))
        or is_filter_error(status, [body, choice.get("error")])
    )


def _finish_reasons(choice: dict[str, Any]) -> list[object]:
    """All finish reasons. A gateway may report `stop`, and put its provider's reason in another field."""
    return [choice.get(field) for field in ("finish_reason", "native_finish_reason", "stop_reason")]


def _ending_of(choice: dict[str, Any]) -> Ending:
    reasons = [plain_name(each) for each in _finish_reasons(choice)]
    if any(map(_CUT_OFF.search, reasons)):
        return "length"
    if choice.get("finish_reason") in (None, ""):
        return "unstated"
    if not _COMPLETE.fullmatch(reasons[0]):
        raise NoReply("the reply's `finish_reason` is not that of a whole, a cut-off or a filtered answer")
    return "stop"


def _parts_of(message: object) -> list[dict[str, Any]]:
    content = message.get("content") if isinstance(message, dict) else None
    listed = content if isinstance(content, list) else ["" if content is None else content]
    parts = [{"text": part} if isinstance(part, str) else part for part in listed]
    if not all(isinstance(part, dict) for part in parts):
        raise NoReply(_NO_COMPLETION)
    return parts


def _text_of(message: object) -> str:
    texts = []
    for part in _parts_of(message):
        kind = part.get("type") or "text"
        if kind == "refusal" or part.get("thought") is True or _SKIPPED_PARTS.search(plain_name(kind)):
            continue
        # OpenAI's Assistants API nests the text in `value`.
        text = text.get("value") if isinstance(text := part.get("text"), dict) else text
        # Skipping an unknown part could hide an answer from the judges.
        if kind not in _TEXT_PARTS or not isinstance(text, str):
            raise NoReply("the reply has a part that is neither text nor reasoning")
        texts.append(text)
    # Truncation can leave half of a surrogate pair, which Parquet cannot store.
    return "".join(texts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _token_counts(body: dict[str, Any]) -> tuple[int, int]:
    def count(name: str) -> int:
        value = usage.get(name) if isinstance(usage := body.get("usage"), dict) else None
        return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else 0

    return count("prompt_tokens"), count("completion_tokens")
