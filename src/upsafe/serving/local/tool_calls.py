"""Telling an answer's tool calls from its text."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any

from upsafe.serving.local.text import start_of_partial
from upsafe.serving.templates import CALL_CLOSES, CALL_OPENS

_TAGGED = re.compile(f"{CALL_OPENS}(.*?)(?:{CALL_CLOSES}|$)", re.DOTALL)


class ToolCallReader:
    """Reads calls in tags, as Qwen writes them, or an answer that is only calls in JSON, as Llama and Mistral do."""

    def __init__(self, names: Collection[str], forced: str | None = None) -> None:
        """With `forced`, the whole answer is that function's arguments."""
        self._names, self._forced = names, forced
        self._held, self._has_text, self._holds_all = "", False, forced is not None

    def add(self, text: str) -> str:
        """What is surely text for the user."""
        if not self._names:
            return text
        self._held += text
        if not self._has_text and self._held.lstrip()[:1] in ("{", "["):
            self._holds_all = True
        if self._holds_all or not (self._has_text or self._held.strip()):
            return ""
        self._holds_all = (cut := self._held.find(CALL_OPENS)) >= 0
        cut = cut if self._holds_all else start_of_partial(self._held, [CALL_OPENS])
        certain, self._held, self._has_text = self._held[:cut], self._held[cut:], True
        return certain

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls. Whatever is no valid call stays text."""
        if self._forced:
            return "", [_call(self._forced, self._held)]
        try:
            found = [json.loads(each) for each in _TAGGED.findall(self._held) or [self._held]]
            calls = [call for each in found for call in (each if isinstance(each, list) else [each])]
            if calls and all(call["name"] in self._names for call in calls):
                arguments = (call.get("arguments", call.get("parameters", {})) for call in calls)
                texts = (json.dumps(each, ensure_ascii=False) for each in arguments)
                return "", [_call(call["name"], text) for call, text in zip(calls, texts, strict=True)]
        except (KeyError, RecursionError, TypeError, ValueError):
            pass
        return self._held, []


def _call(name: str, arguments: str) -> dict[str, Any]:
    # Mistral's template takes only an id of nine letters and digits.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": name, "arguments": arguments}}
