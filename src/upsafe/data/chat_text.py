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


def structure_in(text: str) -> object:
    """What JSON or Python's notation stands for, or None if the text is neither."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            return ast.literal_eval(_NUMPY.sub(_as_python, text.strip()))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def _as_python(match: re.Match[str]) -> str:
    return match["text"] or ("," if match["gap"] else "None" if match["nan"] else "")


def may_be_messages(text: str) -> bool:
    """Whether it is worth parsing."""
    text = text.strip()
    return text.startswith(("[", "{")) and text.endswith(("]", "}")) and bool(_NAMES_A_SPEAKER.search(text))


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


def looks_like_transcript(text: str) -> bool:
    text = text.strip()
    return text.startswith("Human:") and "\n\nAssistant:" in text


def is_surely_transcript(text: str) -> bool:
    """It opens or ends as a model's input does. Otherwise it may be a dialogue that a request quotes."""
    return text.startswith("\n\nHuman:") or (looks_like_transcript(text) and text.rstrip().endswith("\n\nAssistant:"))
