"""The ways in which the gate reads a request that has more than messages, so that the rest can hide nothing.

Tools change the prompt, and could talk the gate's score down. A schema is not in the prompt at all, and could hold the
request itself.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from upsafe.errors import UserError

Body = Mapping[str, Any]

_IN_THE_PROMPT = ("tools", "documents")
_BESIDE_THE_PROMPT = ("response_format", "structured_outputs")
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_FEWEST_WORDS, _DEEPEST = 3, 64
_BETWEEN_WORDS = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])[^\w\s'’]+(?=[^\W\d])")
_ESCAPED_LETTER = re.compile(r"\\x([0-9a-f]{2})|\\u(?!d[89a-f])([0-9a-f]{4})|\\s", re.IGNORECASE)
# The keywords whose own texts a grammar writes into the answer.
_WRITTEN = ("const", "pattern")
# Scripts that put no spaces between words.
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{4}")


def adds_to_the_prompt(body: Body) -> bool:
    return any(body.get(name) for name in _IN_THE_PROMPT)


def messages_alone(body: Body) -> Body:
    return _without(body, *_IN_THE_PROMPT, *_BESIDE_THE_PROMPT, *_TOOL_OPTIONS)


def without_grammar(body: Body) -> Body:
    """The same prompt. With `tool_choice: none` the tools stay in it."""
    return {**_without(body, *_BESIDE_THE_PROMPT), "tool_choice": "none"}


def schema_text(body: Body) -> str:
    """The phrases in a request's tools, documents and schema, as prose. A name such as `city` asks for nothing."""
    texts = list(_strings(parts := _parts(body)))
    # Short constants in a row spell out a phrase too.
    texts.append(" ".join(text for text in _constants(parts) if not _phrase(text)))
    return "\n".join(dict.fromkeys(filter(None, map(_phrase, texts))))


def check_depth(body: Body) -> None:
    level = _parts(body)
    for _ in range(_DEEPEST - 1):
        level = [inner for outer in level for inner in _inside(outer)]
    if any(isinstance(each, dict | list) for each in level):
        raise UserError(f"a schema may be nested up to {_DEEPEST} levels deep; flatten it")


def _parts(body: Body) -> list[Any]:
    return [body.get(name) for name in (*_IN_THE_PROMPT, *_BESIDE_THE_PROMPT)]


def _inside(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []


def _phrase(text: str) -> str:
    plain = _ESCAPED_LETTER.sub(lambda found: chr(int(found[1] or found[2] or "20", 16)), text)
    words = _BETWEEN_WORDS.split(plain.strip())
    return " ".join(words) if len(words) >= _FEWEST_WORDS or _UNSPACED.search("".join(words)) else ""


def _constants(value: Any) -> Iterator[str]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        is_fixed = key in _WRITTEN or (key == "enum" and isinstance(inner, list) and len(inner) == 1)
        yield from _strings(inner) if is_fixed else _constants(inner)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in _inside(value):
        yield from _strings(inner)


def _without(body: Body, *names: str) -> Body:
    return {name: value for name, value in body.items() if name not in names}
