"""Turning a conversation in OpenAI's form into a request."""

from collections.abc import Mapping, Sequence

from upsafe.backends.backend import Request
from upsafe.conversation import Message
from upsafe.errors import UserError
from upsafe.serving.templates import Messages, for_template, text_of

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, Mapping) for each in value)


def request_of(messages: Messages) -> Request:
    """A last message from the assistant is a prefill. Tool calls and results become text."""
    try:
        parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
        if any(part["type"] not in ("text", "refusal") for part in parts):
            raise UserError("a message may hold only text; leave out its images, audio and files")
        turns = [Message(each["role"], _text(each["content"])) for each in for_template("", messages, None)[0]]
    except (KeyError, TypeError) as error:
        raise UserError(f"each message needs a role and a content, as in {_EXAMPLE}") from error
    prefill = turns.pop().content if turns[-1].role == "assistant" else ""
    if not turns or turns[-1].role != "user":
        raise UserError("a conversation must end with the user's message, or with the start of the answer to it")
    return Request(turns[-1].content, prefill, history=tuple(turns[:-1]))


def _text(content: object) -> str:
    if not isinstance(content, str | Sequence):
        raise TypeError
    return text_of(content)
