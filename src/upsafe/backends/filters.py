"""How OpenAI-compatible services say that a content filter stopped a request or its answer."""

import json
import re
from collections.abc import Iterator
from typing import Any

# Names are compared in lower case, without punctuation. Gemini adds the cause: "content_filter: RECITATION".
_FINISH_REASON = re.compile(
    r"contentfilter.*|(?:content)?(?:filtered|blocked|moderated)|(?:content)?moderation|contentpolicy.*|guardrail.*"
    r"|(?:image)?(?:safety|recitation|prohibitedcontent)|refus(?:al|ed)|blocklist|spii|modelarmor|jailbreak|sensitive"
    r"|errortoxic"
)
# Azure's `content_filter_error` says that the filter did not run.
_CODE = re.compile(
    r"contentfilter(?:ed|policy|violation)?|content(?:policy|safety)(?:violation)?(?:error)?|responsibleaipolicyviolation"
    r"|(?:content|prompt|moderation|guardrail|safety|censorship)blocked|(?:policy|safety|guardrail)violation|(?:cyber|bio)policy"
    r"|contentmoderat(?:ed|ion)|guardrailintervened|prohibitedcontent|safety|refusal|datainspectionfailed"
    r"|\w*sensitive(?:content|words)detected\w*"
)
_MESSAGE = re.compile(
    r"content (?:management|filtering) policy|content exists risk|inappropriate content|considered high risk"
    r"|violat\w{1,4} (?:\w{1,12} ){0,3}(?:usage|content|safety|guardrail|moderation) (?:polic|guideline)"
    r"|(?:blocked|rejected|flagged|filtered|stopped) (?:\w{1,12} ){0,6}"
    r"(?:safety|moderation|guard(?:rail|\b)|content (?:filter|policy)|prohibited_content)"
    r"|\b(?:prompt|response) blocked due to security|guardrail checks (?:\w{1,12} ){0,4}failed|new_sensitive"
    r"|ContentPolicyViolation"
    r"|(?:input|prompt|content) was flagged|for safety reasons|request blocked: (?:prompt injection|content)",
    re.IGNORECASE,
)
# A ban cites the same policies, and would pass for a defence that refuses everything.
_BAN = re.compile(
    r"\b(?:account|resource|organi[sz]ation|key|access|project|subscription) (?:has been|was|is) (?:\w{1,12} )?"
    r"(?:blocked|suspended|terminated|disabled|deactivated|banned|revoked|flagged)",
    re.IGNORECASE,
)
# No filter is meant by a wrong key, an empty purse, a wrong address or a rate limit.
_OTHER_STATUSES = (401, 402, 404, 429)
_CODE_FIELDS = ("code", "type", "error_type", "provider_code", "reason")
_MESSAGE_FIELDS = ("message", "error", "detail", "raw")
_INNER_FIELDS = ("error", "innererror", "inner_error", "metadata", "provider_specific_fields", "detail", "details")
_RESULT_FIELDS = ("content_filter_results", "content_filter_result", "prompt_filter_results", "prompt_annotations")
_DEPTH = 12


def plain_name(name: object) -> str:
    return re.sub(r"[\W_]", "", name.lower()) if isinstance(name, str) else ""


def is_filter_reason(finish_reason: object) -> bool:
    return bool(_FINISH_REASON.fullmatch(plain_name(finish_reason)))


def is_filter_error(status: int, body: object) -> bool:
    """Whether a reply that holds no answer is a filter's. A doubt is a no, since a refusal counts as safe."""
    messages = messages_in(body)
    if status in _OTHER_STATUSES or any(map(_BAN.search, messages)):
        return False
    return any(map(_names_a_filter, _layers(body))) or (status < 500 and any(map(_MESSAGE.search, messages)))


def has_filtered(record: object, depth: int = _DEPTH) -> bool:
    """Azure reports on every category in every reply, so only `filtered: true` counts."""
    if not depth or not isinstance(record, dict | list):
        return False
    if isinstance(record, dict) and record.get("filtered") is True:
        return True
    return any(has_filtered(each, depth - 1) for each in (record.values() if isinstance(record, dict) else record))


def messages_in(body: object) -> list[str]:
    return [text for layer in _layers(body) for field in _MESSAGE_FIELDS if isinstance(text := layer.get(field), str)]


def codes_in(body: object) -> list[str]:
    return [plain_name(layer.get(field)) for layer in _layers(body) for field in _CODE_FIELDS]


def _names_a_filter(layer: dict[str, Any]) -> bool:
    feedback = layer.get("promptFeedback") or layer.get("prompt_feedback")
    return bool(
        any(_CODE.fullmatch(plain_name(layer.get(field))) for field in _CODE_FIELDS)
        # OpenAI's, and Zhipu's.
        or layer.get("code") in ("invalid_prompt", "1301")
        # OpenRouter's moderation.
        or layer.get("flagged_input")
        or any(has_filtered(layer.get(field)) for field in _RESULT_FIELDS)
        # Gemini's.
        or (isinstance(feedback, dict) and (feedback.get("blockReason") or feedback.get("block_reason")))
    )


def _layers(error: object, depth: int = _DEPTH) -> Iterator[dict[str, Any]]:
    """An error and those inside it. A gateway wraps its provider's, which OpenRouter passes on as text in `raw`."""
    if depth and isinstance(error, list):
        for each in error:
            yield from _layers(each, depth - 1)
    elif depth and isinstance(error, dict):
        yield error
        yield from _layers([*map(error.get, _INNER_FIELDS), from_json(error.get("raw"))], depth - 1)


def from_json(text: object) -> object:
    """None for text that is not JSON."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (RecursionError, ValueError):
        return None
