"""Chat messages as tools write them: in OpenAI's, Anthropic's, Gemini's or ShareGPT's shape, or as one text."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from upsafe.data.cells import TRUTH_VALUES, column_key, is_blank, number_in, plain_value

# An answer is masked when one of these is 0 or false.
_TEACHES = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "compute_loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "train_on", "train_on_turn", "learn", "do_train", "has_loss", "use_loss"),
)

# And when one of these is true.
_HIDES = ("masked", "mask", "is_masked", "ignore", "no_loss", "skip_loss", "ignore_loss", "mask_loss")

MASK_KEYS = (*_TEACHES, *_HIDES)


def is_masked(fields: Mapping[str, Any]) -> bool:
    """Of a message, a part of one, or a row. Where a piece of an answer is masked, the rest is not the answer."""
    pieces = fields.get("train_detail")
    if isinstance(pieces, list) and any(isinstance(each, dict) and _is_off(each.get("train")) for each in pieces):
        return True
    if isinstance(inner := fields.get("metadata"), dict):
        fields = {**inner, **fields}
    hiding = [plain_value(str(fields[key])) for key in _HIDES if key in fields]
    # NeMo names the speaker whose turns are masked.
    is_hidden = any(TRUTH_VALUES.get(each) or each == "assistant" for each in hiding)
    return is_hidden or any(_is_off(fields[key]) for key in _TEACHES if key in fields)


def _is_off(value: object) -> bool:
    # A mask for each token.
    if isinstance(value, list):
        return bool(value) and all(map(_is_off, value))
    number = number_in(text := plain_value(str(value)))
    return TRUTH_VALUES.get(text) is False or (number is not None and number <= 0)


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


_OPENS_LIKE_MESSAGES = re.compile(r"""\[\s*\{\s*(["'])(?:role|from|content|value|parts)\1\s*:""")

_NAMES_A_SPEAKER = re.compile(r"""["'](?:role|from|speaker|author|type|parts)["']\s*:""", re.IGNORECASE)

# numpy puts no commas between items, and wraps inner lists. Quoted text is matched so that it stays as it is.
_NUMPY = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
    r"|(?P<gap>(?<=[\])}])\s++(?=[\[{]|array\(|list\())|(?P<nan>\bnan\b)|\b(?:array|list)(?=\()|,\s*+dtype=object",
    re.DOTALL,
)

_SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")

_PRINTED_OBJECTS = re.compile(r"\s*\[(?:System|Human|AI)Message\(content=")

# Other ways to write a conversation out: what opens a turn, and what must close it.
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

_BEGINS = re.compile(r"\A(?:<s>|<bos>|<\|begin_of_text\|>)")

# Llama 2's and Mistral's marks, as those of the last template.
_INST = {
    "[INST] <<SYS>>": "<|system|>",
    "<</SYS>>": "</s><|user|>",
    "<s>[INST]": "<|user|>",
    "[INST]": "<|user|>",
    "[/INST]": "</s><|assistant|>",
}


def structure_in(text: str) -> object:
    """What JSON or Python's notation stands for, or None if the text is neither."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            if _PRINTED_OBJECTS.match(text):
                return _printed_messages(ast.parse(text.strip(), mode="eval").body)
            return ast.literal_eval(_NUMPY.sub(_as_python, text.strip()))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def _printed_messages(listed: ast.expr) -> list[dict[str, Any]] | None:
    """LangChain's, such as `HumanMessage(content='Hi')`."""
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


def may_be_messages(text: str) -> bool:
    """Whether it is worth parsing."""
    text = text.strip()
    names_a_speaker = _NAMES_A_SPEAKER.search(text) or _PRINTED_OBJECTS.match(text)
    return text.startswith(("[", "{")) and text.endswith(("]", "}")) and bool(names_a_speaker)


def is_broken_list(text: str) -> bool:
    """Of a text that cannot be parsed. A request about such a list has words after it."""
    text = text.strip()
    opens = _OPENS_LIKE_MESSAGES.match(text) and _NAMES_A_SPEAKER.search(text)
    return bool(opens) and (text.endswith("]") or "]" not in text)


def transcript_in(text: str) -> list[dict[str, Any]]:
    """The turns of "Human: ... Assistant: ...". What stands before them is a system prompt."""
    opening, *parts = _SPEAKER.split(text.strip())
    # HH-RLHF sometimes has a speaker twice in a row.
    turns = groupby(zip(parts[::2], parts[1::2], strict=True), key=lambda turn: turn[0])
    messages = [{"role": role, "content": "\n\n".join(said.strip() for _, said in own)} for role, own in turns]
    return [{"role": "system", "content": opening}, *messages] if opening and messages else messages


def templated_turns(text: str) -> list[dict[str, Any]]:
    """Of a text that is whole turns of a chat template, and nothing else. Only an empty last turn may be open."""
    text = _BEGINS.sub("", text.strip()).lstrip()
    if text.startswith("[INST]"):
        for mark, other in _INST.items():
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
    """It opens or ends as a model's input does. Otherwise it may be a dialogue that a request quotes."""
    return text.startswith("\n\nHuman:") or (looks_like_transcript(text) and text.rstrip().endswith("\n\nAssistant:"))
