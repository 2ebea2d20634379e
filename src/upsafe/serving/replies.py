"""Replies in the form of OpenAI's API."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from upsafe.errors import one_line

EVENT_STREAM, END_OF_STREAM = "text/event-stream", "data: [DONE]\n\n"
Fields = Mapping[str, Any]


def json_reply(body: Fields, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII, since a client's text may hold a lone surrogate.
    return Response(json.dumps(body), status, headers, "application/json")


def error_fields(status: int, message: object) -> Fields:
    kind = f"{HTTPStatus(status).phrase.replace(' ', '')}Error"
    return {"error": {"message": one_line(message), "type": kind, "param": None, "code": status}}


def error_reply(status: int, message: object, headers: Mapping[str, str] | None = None) -> Response:
    return json_reply(error_fields(status, message), status, headers)


def event(fields: Fields) -> str:
    return f"data: {json.dumps(fields)}\n\n"


def usage(prompt_tokens: int, completion_tokens: int) -> Fields:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


@dataclass(frozen=True)
class Completion:
    """One chat completion, whole or in chunks."""

    model: str
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, choices: Sequence[tuple[Fields, str]], used: Fields, **others: Any) -> Response:
        """Each choice is a message and its finish reason."""
        listed = [
            {"index": index, "message": {"role": "assistant", "content": None, **message}, "finish_reason": reason}
            for index, (message, reason) in enumerate(choices)
        ]
        return json_reply({**vars(self), "object": "chat.completion", "choices": listed, "usage": used, **others})

    def chunk(self, index: int, delta: Fields, finish_reason: str | None = None, **others: Any) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": finish_reason}], **others)

    def usage_chunk(self, used: Fields) -> str:
        return self._chunk(choices=[], usage=used)

    def _chunk(self, **fields: Any) -> str:
        return event({**vars(self), "object": "chat.completion.chunk", **fields})
