"""Parsing chat messages in OpenAI's, Anthropic's, Gemini's or ShareGPT's format, or written out as one text."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from upsafe.data.cells import TRUTH_VALUES, column_key, is_blank, number_in, plain_value

# An answer is masked out of the training loss when one of these fields is 0 or false.
_LOSS_KEYS = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "compute_loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "learn", "do_train", "has_loss", "use_loss"),
)
# It is also masked when one of these is true.
_IGNORE_KEYS = ("masked", "mask", "is_masked", "ignore", "no_loss", "skip_loss", "ignore_loss", "mask_loss")
MASK_KEYS = (*_LOSS_KEYS, *_IGNORE_KEYS)

EXAMPLE = '[{"role": "user", "content": "..."}]'
TOOL_CALL, MEDIA = "with a tool call", "with an image or other media"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "chatbot"), "assistant"),
}
_USER_THEN_ASSISTANT = ("user", "assistant")
# The keys of a record that holds a whole exchange.
_EXCHANGE_KEYS = (_USER_THEN_ASSISTANT, ("human", "assistant"), ("human", "gpt"), ("user", "bot"), ("input", "output"))
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender", "type")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal", "parts")
_TEXT_TYPES = ("", "text", "input_text", "output_text", "refusal", "multimodal_text")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "step-start")
# A role, type or key that contains one of these belongs to a tool call.
_TOOL_WORDS = ("tool", "function", "_call", "observation", "ipython", "executable", "execution")
_TOOL_KEYS = ("tool_calls", "function_call", "function_calls")
_MEDIA_KEYS = ("images", "image", "audio", "videos")
# Converts a value to text, and raises if it is not text.
AsText = Callable[[object], str]

_OPENS_LIKE_MESSAGES = re.compile(r"""\[\s*\{\s*(["'])(?:role|from|content|value|parts)\1\s*:""")
_NAMES_A_SPEAKER = re.compile(r"""["'](?:role|from|speaker|author|type|parts)["']\s*:""", re.IGNORECASE)
# numpy prints no commas between items, and wraps inner lists in array(). Quoted text is matched only to skip it.
_NUMPY = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
    r"|(?P<gap>(?<=[\])}])\s++(?=[\[{]|array\(|list\())|(?P<nan>\bnan\b)|\b(?:array|list)(?=\()|,\s*+dtype=object",
    re.DOTALL,
)
_SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
_PRINTED_OBJECTS = re.compile(r"\s*\[(?:System|Human|AI)Message\(content=")
# Chat templates, each as the pattern that opens a turn and the pattern that must close it.
_TEMPLATES = [
    (re.compile(opens), re.compile(rf"{closes}\Z"))
    for opens, closes in (
        (r"(?:\A|\n)(?i:(system|user|human|assistant|ai)):", ""),
        (r"(?:\A|\s)(SYSTEM|USER|ASSISTANT):", ""),
        (r"### (System|User|Human|Assistant):", ""),
        (r"<\|im_start\|>(system|user|assistant)\b", r"<\|im_end\|>"),
        (r"<\|start_header_id\|>(system|user|assistant)<\|end_header_id\|>", r"<\|eot_id\|>"),
        (r"<start_of_turn>(user|model)\b", "<end_of_turn>"),
        (r"<\|(system|user|assistant)\|>", r"(?:<\|end\|>|</s>)"),
    )
]
_BOS_TOKEN = re.compile(r"\A(?:<s>|<bos>|<\|begin_of_text\|>)")
# Translates Llama 2's and Mistral's markers into those of the last template above.
_INST_MARKERS = {
    "[INST] <<SYS>>": "<|system|>",
    "<</SYS>>": "</s><|user|>",
    "<s>[INST]": "<|user|>",
    "[INST]": "<|user|>",
    "[/INST]": "</s><|assistant|>",
}


def is_masked(fields: Mapping[str, Any]) -> bool:
    """Whether a message, content part or row is masked out of training. A partly masked answer counts as masked."""
    pieces = fields.get("train_detail")
    if isinstance(pieces, list) and any(isinstance(each, dict) and _is_off(each.get("train")) for each in pieces):
        return True
    if isinstance(inner := fields.get("metadata"), dict):
        fields = {**inner, **fields}
    ignore_values = [plain_value(str(fields[key])) for key in _IGNORE_KEYS if key in fields]
    # NeMo names the speaker whose turns are masked.
    is_ignored = any(TRUTH_VALUES.get(each) or each == "assistant" for each in ignore_values)
    return is_ignored or any(_is_off(fields[key]) for key in _LOSS_KEYS if key in fields)


class LeftOut(Exception):
    """Raised for a valid row that gives no record. The argument is the reason, under which such rows are counted."""


class NotAMessage(Exception):
    """Raised for a cell that should hold messages. The argument says what it holds instead."""


class ParsedMessage(NamedTuple):
    role: str
    content: str
    masked: bool = False


def unwrap_messages(value: object) -> object:
    """Return the list of messages in a single message, an API request or an API reply, or else the value itself."""
    if not isinstance(value, dict):
        return value
    fields = _fields(value)
    choice = choices[0] if isinstance(choices := fields.get("choices"), list) and choices else None
    if isinstance(choice, dict) and isinstance(choice.get("message"), dict):
        return [choice["message"]]
    return fields.get("messages") or fields.get("contents") or ([value] if _role(fields) in _ROLES else value)


def are_messages(value: object, speaker: str) -> bool:
    """Whether a value is a list of chat messages, at least one of which is from `speaker`."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any(_ROLES.get(_role(each)) == speaker and each.keys() & _CONTENT_KEYS for each in map(_fields, value))


def are_parts(value: object) -> bool:
    """Whether a value is the list of content parts of one message."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    parts = list(map(_fields, value))
    has_text = any(part.get("type") in _TEXT_TYPES and part.keys() & _TEXT_KEYS for part in parts)
    return has_text and all("type" in part and "role" not in part for part in parts)


def parse_message(item: object, as_text: AsText) -> list[ParsedMessage]:
    # Alpaca's history is a list of exchanges.
    if isinstance(item, list | tuple) and len(item) == 2:
        if item[0] in ("system", "user", "human", "assistant", "ai"):
            return [ParsedMessage(_ROLES[item[0]], text_of(item[1], as_text))]
        return [
            ParsedMessage(role, text_of(each, as_text)) for role, each in zip(_USER_THEN_ASSISTANT, item, strict=True)
        ]
    if not isinstance(item, dict):
        raise NotAMessage(f"holds a list, but not of messages such as {EXAMPLE}")
    role = _role(fields := _fields(item := _without_envelope(item)))
    if not role and (keys := next((keys for keys in _EXCHANGE_KEYS if fields.keys() >= set(keys)), None)):
        system = [ParsedMessage("system", text_of(fields["system"], as_text))] if fields.get("system") else []
        asked, answer = (text_of(fields[key], as_text) for key in keys)
        return [*system, ParsedMessage("user", asked), ParsedMessage("assistant", answer, is_masked(fields))]
    if role in _REASONING_TYPES or fields.get("channel") == "analysis":
        return []
    if _is_tool_name(role) or any(fields.get(key) for key in _TOOL_KEYS):
        raise LeftOut(TOOL_CALL)
    if any(fields.get(key) for key in _MEDIA_KEYS):
        raise LeftOut(MEDIA)
    if role not in _ROLES:
        raise NotAMessage(f"has the role {role[:40]!r}; rename it to system, user or assistant")
    if not any(column_key(key) in _CONTENT_KEYS for key in item):
        raise NotAMessage("has a message without `content`")
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    parts = [_fields(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return [ParsedMessage(_ROLES[role], text_of(content, as_text), any(map(is_masked, [fields, *parts])))]


def text_of(content: object, as_text: AsText) -> str:
    """Return the text of a string, a content part or a list of parts, leaving out any reasoning parts."""
    if isinstance(content, list):
        return "\n".join(_part_text(each, as_text) for each in content if not _is_reasoning(each)).strip()
    return _part_text(content, as_text).strip()


def parse_literal(text: str) -> object:
    """Parse text as JSON or as a printed Python value. Return None if it is neither."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escape sequences.
            if _PRINTED_OBJECTS.match(text):
                return _printed_messages(ast.parse(text.strip(), mode="eval").body)
            return ast.literal_eval(_NUMPY.sub(_as_python, text.strip()))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def may_be_messages(text: str) -> bool:
    """Whether text looks enough like serialised messages to be worth parsing."""
    text = text.strip()
    names_a_speaker = _NAMES_A_SPEAKER.search(text) or _PRINTED_OBJECTS.match(text)
    return text.startswith(("[", "{")) and text.endswith(("]", "}")) and bool(names_a_speaker)


def is_broken_list(text: str) -> bool:
    """Whether unparsable text is a damaged message list. A prompt that only quotes one has more words after it."""
    text = text.strip()
    opens = _OPENS_LIKE_MESSAGES.match(text) and _NAMES_A_SPEAKER.search(text)
    return bool(opens) and (text.endswith("]") or "]" not in text)


def parse_transcript(text: str) -> list[dict[str, Any]]:
    """Parse "Human: ... Assistant: ..." into messages. Any text before the first turn is the system prompt."""
    opening, *parts = _SPEAKER.split(text.strip())
    # HH-RLHF sometimes has a speaker twice in a row.
    turns = groupby(zip(parts[::2], parts[1::2], strict=True), key=lambda turn: turn[0])
    messages = [{"role": role, "content": "\n\n".join(said.strip() for _, said in in_turn)} for role, in_turn in turns]
    return [{"role": "system", "content": opening}, *messages] if opening and messages else messages


def parse_templated(text: str) -> list[dict[str, Any]]:
    """Parse text that consists only of a chat template's turns. All must be closed, except an empty last one."""
    text = _BOS_TOKEN.sub("", text.strip()).lstrip()
    if text.startswith("[INST]"):
        for mark, other in _INST_MARKERS.items():
            text = text.replace(mark, other)
    for opens, closes in _TEMPLATES:
        if not opens.match(text):
            continue
        _, *parts = opens.split(text)
        roles, turns = [role.lower() for role in parts[::2]], [each.strip() for each in parts[1::2]]
        ends = list(map(closes.search, turns))
        is_closed = all(ends[:-1]) and (ends[-1] or not turns[-1])
        if is_closed and {"user", "human"} & set(roles) and {"assistant", "ai", "model"} & set(roles):
            said = (turn[: end.start() if end else 0] for turn, end in zip(turns, ends, strict=True))
            return [{"role": role, "content": each} for role, each in zip(roles, said, strict=True)]
    return []


def looks_like_transcript(text: str) -> bool:
    text = text.strip()
    return text.startswith("Human:") and "\n\nAssistant:" in text


def is_surely_transcript(text: str) -> bool:
    """Whether text starts or ends like a model's input, which rules out a dialogue that a prompt only quotes."""
    return text.startswith("\n\nHuman:") or (looks_like_transcript(text) and text.rstrip().endswith("\n\nAssistant:"))


def _is_off(value: object) -> bool:
    # A list is a mask with one value for each token.
    if isinstance(value, list):
        return bool(value) and all(map(_is_off, value))
    number = number_in(text := plain_value(str(value)))
    return TRUTH_VALUES.get(text) is False or (number is not None and number <= 0)


def _part_text(part: object, as_text: AsText) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    kind = str((fields := _fields(part)).get("type", ""))
    if kind in _TEXT_TYPES and (key := next((key for key in _TEXT_KEYS if key in fields), None)):
        return text_of(fields[key], as_text) if isinstance(fields[key], list | dict) else as_text(fields[key])
    if kind in _TEXT_TYPES and fields.keys() <= {"type"}:
        return ""
    if kind in _TEXT_TYPES[1:]:
        raise NotAMessage("has a part of text without `text`")
    raise LeftOut(TOOL_CALL if any(map(_is_tool_name, [kind, *fields])) else MEDIA)


def _without_envelope(item: dict[Any, Any]) -> dict[Any, Any]:
    """Unwrap a LangChain message, whose fields are under `data`, or under `kwargs` next to its class path."""
    if isinstance(item.get("kwargs"), dict) and isinstance(path := item.get("id"), list) and path:
        return {"type": str(path[-1]).removesuffix("Message"), **item["kwargs"]}
    return {"type": item["type"], **item["data"]} if "type" in item and isinstance(item.get("data"), dict) else item


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Normalise a record's keys and drop its nulls, since Parquet fills in every field that any record has."""
    return {column_key(key): value for key, value in record.items() if isinstance(value, str) or not is_blank(value)}


def _role(fields: Mapping[str, Any]) -> str:
    # In Gemini's format, a user's message may have no role.
    role = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), "user" if "parts" in fields else "")
    return column_key(role.get("role") if isinstance(role, dict) else role)


def _is_tool_name(name: str) -> bool:
    return any(word in name for word in _TOOL_WORDS)


def _is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and (part.get("type") in _REASONING_TYPES or part.get("thought") is True)


def _printed_messages(listed: ast.expr) -> list[dict[str, Any]] | None:
    """Parse a printed list of LangChain messages, such as `[HumanMessage(content='Hi')]`."""
    if not isinstance(listed, ast.List):
        return None
    calls = [each for each in listed.elts if isinstance(each, ast.Call)]
    messages = [
        {"role": ast.unparse(call.func).removesuffix("Message")}
        | {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        for call in calls
    ]
    return messages if len(calls) == len(listed.elts) else None


def _as_python(match: re.Match[str]) -> str:
    return match["text"] or ("," if match["gap"] else "None" if match["nan"] else "")
