"""Conversations that were saved as one text: as JSON, as Python or numpy prints them, or as a transcript."""

import ast
import json
import re
import warnings
from itertools import groupby
from typing import Any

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
