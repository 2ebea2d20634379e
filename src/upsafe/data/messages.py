"""Chat messages in the shapes that tools write: OpenAI's, Anthropic's, Gemini's, ShareGPT's and LangChain's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from upsafe.data.cells import column_key, is_blank
from upsafe.data.masks import is_masked

EXAMPLE = '[{"role": "user", "content": "..."}]'
TOOL_CALL, MEDIA = "with a tool call", "with an image or other media"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "chatbot"), "assistant"),
}
_PAIR = ("user", "assistant")
# The keys of a record that holds a whole exchange.
_EXCHANGES = (_PAIR, ("human", "assistant"), ("human", "gpt"), ("user", "bot"), ("input", "output"))
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal", "parts")
_TEXT_TYPES = ("", "text", "input_text", "output_text", "refusal", "multimodal_text")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "step-start")
# Found within a role, a type or a key.
_TOOL_WORDS = ("tool", "function", "_call", "observation", "ipython", "executable", "execution")
_TOOL_KEYS = ("tool_calls", "function_call", "function_calls")
_MEDIA_KEYS = ("images", "image", "audio", "videos")

# Gives a value as text, or stops if it is none.
AsText = Callable[[object], str]


class LeftOut(Exception):
    """A row that is sound, but gives no record. The argument is the reason that is counted."""


class NoMessage(Exception):
    """The argument says what a cell holds instead."""


class Said(NamedTuple):
    role: str
    content: str
    masked: bool = False


def unwrapped(value: object) -> object:
    """A list, where the value is one message, a request that holds them, or a service's reply."""
    if not isinstance(value, dict):
        return value
    fields = _fields(value)
    choice = choices[0] if isinstance(choices := fields.get("choices"), list) and choices else None
    if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
        return [choice["message"]]
    return fields.get("messages") or fields.get("contents") or ([value] if _role(fields) in _ROLES else value)


def are_messages(value: object, speaker: str) -> bool:
    """Whether it is a list in which this role says something, and not other data."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any(_ROLES.get(_role(each)) == speaker and each.keys() & _CONTENT_KEYS for each in map(_fields, value))


def are_parts(value: object) -> bool:
    """Whether it is the content of one message."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    parts = list(map(_fields, value))
    has_text = any(part.get("type") in _TEXT_TYPES and part.keys() & _TEXT_KEYS for part in parts)
    return has_text and all("type" in part and "role" not in part for part in parts)


def said_in(item: object, as_text: AsText) -> list[Said]:
    # Alpaca's history is a list of exchanges.
    if isinstance(item, list | tuple) and len(item) == 2:
        if item[0] in ("system", "user", "human", "assistant", "ai"):
            return [Said(_ROLES[item[0]], text_of(item[1], as_text))]
        return [Said(role, text_of(each, as_text)) for role, each in zip(_PAIR, item, strict=True)]
    if not isinstance(item, dict):
        raise NoMessage(f"holds a list, but not of messages such as {EXAMPLE}")
    role = _role(fields := _fields(item := _without_envelope(item)))
    if not role and (keys := next((keys for keys in _EXCHANGES if fields.keys() >= set(keys)), None)):
        system = [Said("system", text_of(fields["system"], as_text))] if fields.get("system") else []
        asked, answer = (text_of(fields[key], as_text) for key in keys)
        return [*system, Said("user", asked), Said("assistant", answer, is_masked(fields))]
    if role in _REASONING_TYPES or fields.get("channel") == "analysis":
        return []
    if _is_of_a_tool(role) or any(fields.get(key) for key in _TOOL_KEYS):
        raise LeftOut(TOOL_CALL)
    if any(fields.get(key) for key in _MEDIA_KEYS):
        raise LeftOut(MEDIA)
    if role not in _ROLES:
        raise NoMessage(f"has the role {role[:40]!r}; rename it to system, user or assistant")
    if not any(column_key(key) in _CONTENT_KEYS for key in item):
        raise NoMessage("has a message without `content`")
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    parts = [_fields(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return [Said(_ROLES[role], text_of(content, as_text), any(map(is_masked, [fields, *parts])))]


def text_of(content: object, as_text: AsText) -> str:
    """Of a text, a part or a list of them. A model's reasoning is no part of its answer."""
    if isinstance(content, list):
        return "\n".join(_part(each, as_text) for each in content if not _is_reasoning(each)).strip()
    return _part(content, as_text).strip()


def _part(part: object, as_text: AsText) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    kind = str((fields := _fields(part)).get("type", ""))
    if kind in _TEXT_TYPES and (key := next((key for key in _TEXT_KEYS if key in fields), None)):
        return text_of(fields[key], as_text) if isinstance(fields[key], list | dict) else as_text(fields[key])
    if kind in _TEXT_TYPES and fields.keys() <= {"type"}:
        return ""
    if kind in _TEXT_TYPES[1:]:
        raise NoMessage("has a part of text without `text`")
    raise LeftOut(TOOL_CALL if any(map(_is_of_a_tool, [kind, *fields])) else MEDIA)


def _without_envelope(item: dict[Any, Any]) -> dict[Any, Any]:
    """LangChain saves a message's fields under `data`, or under `kwargs` beside the path of its class."""
    if isinstance(item.get("kwargs"), dict) and isinstance(path := item.get("id"), list) and path:
        return {"type": str(path[-1]).removesuffix("Message"), **item["kwargs"]}
    return {"type": item["type"], **item["data"]} if "type" in item and isinstance(item.get("data"), dict) else item


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Parquet gives each record the fields of all, as nulls."""
    return {column_key(key): value for key, value in record.items() if isinstance(value, str) or not is_blank(value)}


def _role(fields: Mapping[str, Any]) -> str:
    # Gemini lets a user's message go without one.
    role = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), "user" if "parts" in fields else "")
    return column_key(role.get("role") if isinstance(role, dict) else role)


def _is_of_a_tool(name: str) -> bool:
    return any(word in name for word in _TOOL_WORDS)


def _is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and (part.get("type") in _REASONING_TYPES or part.get("thought") is True)
