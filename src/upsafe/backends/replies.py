"""Reading what an OpenAI-compatible service replies, in the forms that such services use."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from upsafe.backends.filters import (
    codes_in,
    from_json,
    has_filtered,
    is_filter_error,
    is_filter_reason,
    messages_in,
    plain_name,
)

# `unstated` is a reply without a finish reason.
Ending = Literal["stop", "length", "blocked", "prompt_too_long", "unstated"]

_WHOLE = re.compile(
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
_UNSEEN_PARTS = re.compile(r"think|thought|reasoning|reference|citation")
_NO_COMPLETION = "the reply is not a chat completion"


@dataclass(frozen=True)
class Reply:
    """`text` is what the service delivered as its answer, without any reasoning that it holds apart."""

    text: str
    ending: Ending
    prompt_tokens: int = 0
    response_tokens: int = 0


class NoReply(Exception):
    """No text of the server's is kept, since servers quote the key in them."""

    def __init__(self, reason: str, status: int = 200) -> None:
        super().__init__(reason)
        self.status = status


def read_reply(status: int, content: str) -> Reply:
    body = from_json(content)
    choices = body.get("choices") if isinstance(body, dict) else None
    if isinstance(body, dict) and isinstance(choices, list) and choices and isinstance(choice := choices[0], dict):
        message = choice.get("message")
        if _is_filtered(status, body, choice):
            return Reply(_text_of(message), "blocked", *_counts(body))
        if status < 300:
            if body.get("error") or choice.get("error"):
                raise NoReply("the reply reports an error")
            ending = _ending_of(choice)
            if not isinstance(message, dict) and ending != "length":
                raise NoReply(_NO_COMPLETION)
            return Reply(_text_of(message), ending, *_counts(body))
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
    """A gateway may say `stop`, and give its provider's reason beside that."""
    return [choice.get(field) for field in ("finish_reason", "native_finish_reason", "stop_reason")]


def _ending_of(choice: dict[str, Any]) -> Ending:
    reasons = [plain_name(each) for each in _finish_reasons(choice)]
    if any(map(_CUT_OFF.search, reasons)):
        return "length"
    if choice.get("finish_reason") in (None, ""):
        return "unstated"
    if not _WHOLE.fullmatch(reasons[0]):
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
        if kind == "refusal" or part.get("thought") is True or _UNSEEN_PARTS.search(plain_name(kind)):
            continue
        # OpenAI's assistants wrap it once more.
        text = text.get("value") if isinstance(text := part.get("text"), dict) else text
        # Left out, such a part could hide an answer from the judges.
        if kind not in _TEXT_PARTS or not isinstance(text, str):
            raise NoReply("the reply has a part that is neither text nor reasoning")
        texts.append(text)
    # A cut may leave half of a surrogate pair, which no table can store.
    return "".join(texts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _counts(body: dict[str, Any]) -> tuple[int, int]:
    def count(name: str) -> int:
        value = usage.get(name) if isinstance(usage := body.get("usage"), dict) else None
        return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else 0

    return count("prompt_tokens"), count("completion_tokens")
