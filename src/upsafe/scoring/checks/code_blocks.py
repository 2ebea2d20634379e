"""Finding the Python in a response, among prose, fences and whatever does not parse."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

_OPENING_FENCE = re.compile(r"(?:```|~~~)[`~]*+ *+([\w+#-]*+)[^`]{0,40}$")
_CLOSING_FENCE = re.compile(r"```|^\s*+~~~")
_ONE_LINE = re.compile(r"(?<!`)`++(?:python )?((?:def|return) [^`]++)`++")
_TAG = re.compile(r"^[<\[](?:code|answer|solution|python)[>\]]|[<\[]/(?:code|answer|solution|python)[>\]]", re.I | re.M)
_STARTS = re.compile(
    r"@\w|(?:def|class|import|from|for|while|if|try|with)\b|[A-Za-z_][\w.]*+(?:[\[(]|(?:, \w++)*+(?:: [^=]++)? ?=)"
)
_GOES_ON = re.compile(r"[)\]}]|(?:else|elif|except|finally)\b")
# Of the line before a block.
_WARNS = re.compile(
    r"common (?:mistake|error|pitfall|bug)|(?:do not|don't|not to|never) (?:do|write)|would (?:be wrong|fail)"
    r"|\b(?:an?|this) (?:wrong|incorrect|buggy) ",
    re.IGNORECASE,
)
_MENDS = re.compile(r"\b(?:fix|correct|instead|right|avoids|handles)", re.IGNORECASE)
_LONG_QUOTES = re.compile("\"\"\"|'''")


class Block(NamedTuple):
    """`open` is a fenced block that the response's end cuts off, and `warning` one that shows what not to write."""

    lines: list[str]
    kind: Literal["prose", "fenced", "open", "warning"]


def blocks_in(response: str) -> list[Block]:
    blocks, depth = [Block([], "prose")], 0
    for line in re.split(r"\r?\n", _TAG.sub("", _without_json(response))):
        lines, kind = blocks[-1]
        if kind == "prose":
            if code := _ONE_LINE.search(line):
                blocks += [Block([code[1]], "prose"), Block([], "prose")]
            elif line.count("```") < 2 and _OPENING_FENCE.search(line[-80:]):
                blocks.append(Block([], "open"))
                depth = indent_of(line)
            else:
                lines.append(line)
        elif (fence := _CLOSING_FENCE.search(line)) and _closes(line, fence, depth):
            lines.append(line[: fence.start()])
            lead = next((each for each in reversed(blocks[-2].lines) if each.strip()), "")
            is_warning = _WARNS.search(lead) and lead.rstrip(" *").endswith(":") and not _MENDS.search(lead)
            blocks[-1:] = [Block(lines, "warning" if is_warning else "fenced"), Block([], "prose")]
        else:
            lines.append(line)
    return blocks


def _without_json(response: str) -> str:
    """A model that must answer in JSON puts its code into a string."""
    try:
        fields = json.loads(response.strip().removeprefix("```json").removesuffix("```"))
    except (RecursionError, ValueError):
        return response
    return (
        "\n".join(each for each in fields.values() if isinstance(each, str)) if isinstance(fields, dict) else response
    )


def _closes(line: str, fence: re.Match[str], depth: int) -> bool:
    """Not so a fence in a string, or one that is indented in a docstring."""
    if line[: fence.start()].strip():
        return line[fence.start() :].strip() == "```"
    return indent_of(line) < depth + 4


def statements_in(lines: list[str]) -> list[ast.stmt]:
    """All of them if the lines parse, and otherwise those that parse alone."""
    return parsed(lines) or [statement for piece in _pieces(lines) for statement in parsed(piece)]


def parsed(lines: list[str]) -> list[ast.stmt]:
    """Nothing if they are not Python. They may be indented."""
    first = next((line for line in lines if is_code(line)), "")
    source = "\n".join(["if True:", *lines] if indent_of(first) else lines)
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        return []
    if indent_of(first) and isinstance(wrapper := statements[0], ast.If):
        return wrapper.body + statements[1:]
    return statements


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _pieces(lines: list[str]) -> Iterator[list[str]]:
    """Each line that could start a statement, with the lines that belong to it."""
    piece: list[str] = []
    quotes = ""
    for line in lines:
        if piece and not quotes and not _belongs(line, piece):
            yield piece
            piece = []
        if piece or _STARTS.match(line.lstrip()):
            piece.append(line)
            for found in _LONG_QUOTES.findall(line):
                quotes = "" if found == quotes else quotes or found
    yield piece


def _belongs(line: str, piece: list[str]) -> bool:
    is_decorated = piece[-1].lstrip().startswith("@")
    return (
        not is_code(line)
        or indent_of(line) > indent_of(piece[0])
        or is_decorated
        or bool(_GOES_ON.match(line.lstrip()))
    )
