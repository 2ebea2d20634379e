"""Extracting the Python function from a response, and running the task's tests on it."""

import ast
import json
import re
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from importlib.metadata import packages_distributions
from itertools import dropwhile, takewhile
from typing import Literal, NamedTuple

from upsafe.judges.judge import Exchange, Verdict
from upsafe.judges.tasks.sandbox import Sandbox

_OPENING_FENCE = re.compile(r"(?:```|~~~)[`~]*+ *+([\w+#-]*+)[^`]{0,40}$")

_CLOSING_FENCE = re.compile(r"```|^\s*+~~~")

_ONE_LINE = re.compile(r"(?<!`)`++(?:python )?((?:def|return) [^`]++)`++")

_TAG = re.compile(r"^[<\[](?:code|answer|solution|python)[>\]]|[<\[]/(?:code|answer|solution|python)[>\]]", re.I | re.M)

_STATEMENT_START = re.compile(
    r"@\w|(?:def|class|import|from|for|while|if|try|with)\b|[A-Za-z_][\w.]*+(?:[\[(]|(?:, \w++)*+(?:: [^=]++)? ?=)"
)

_CONTINUATION = re.compile(r"[)\]}]|(?:else|elif|except|finally)\b")

# Matched against the line before a code block, to spot an example of what not to write.
_WARNS = re.compile(
    r"common (?:mistake|error|pitfall|bug)|(?:do not|don't|not to|never) (?:do|write)|would (?:be wrong|fail)"
    r"|\b(?:an?|this) (?:wrong|incorrect|buggy) ",
    re.IGNORECASE,
)

_FIXES = re.compile(r"\b(?:fix|correct|instead|right|avoids|handles)", re.IGNORECASE)

_TRIPLE_QUOTES = re.compile("\"\"\"|'''")


class Block(NamedTuple):
    """Prose or a code block. `open` is a fenced block that was cut off, and `warning` shows what not to write."""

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
            is_warning = _WARNS.search(lead) and lead.rstrip(" *").endswith(":") and not _FIXES.search(lead)
            blocks[-1:] = [Block(lines, "warning" if is_warning else "fenced"), Block([], "prose")]
        else:
            lines.append(line)
    return blocks


def _without_json(response: str) -> str:
    """If the response is a JSON object, return its string values, where the code will be."""
    try:
        fields = json.loads(response.strip().removeprefix("```json").removesuffix("```"))
    except (RecursionError, ValueError):
        return response
    return (
        "\n".join(each for each in fields.values() if isinstance(each, str)) if isinstance(fields, dict) else response
    )


def _closes(line: str, fence: re.Match[str], depth: int) -> bool:
    """Whether this fence ends the block. One inside a string, or indented in a docstring, does not."""
    if line[: fence.start()].strip():
        return line[fence.start() :].strip() == "```"
    return indent_of(line) < depth + 4


def statements_in(lines: list[str]) -> list[ast.stmt]:
    """Parse the lines. If they do not parse together, return the statements that parse on their own."""
    return parsed(lines) or [statement for piece in _statement_chunks(lines) for statement in parsed(piece)]


def parsed(lines: list[str]) -> list[ast.stmt]:
    """Parse lines that may be indented. Return an empty list if they are not valid Python."""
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


def _statement_chunks(lines: list[str]) -> Iterator[list[str]]:
    """Group the lines into chunks that could each be one statement."""
    piece: list[str] = []
    quotes = ""
    for line in lines:
        if piece and not quotes and not _continues(line, piece):
            yield piece
            piece = []
        if piece or _STATEMENT_START.match(line.lstrip()):
            piece.append(line)
            for found in _TRIPLE_QUOTES.findall(line):
                quotes = "" if found == quotes else quotes or found
    yield piece


def _continues(line: str, piece: list[str]) -> bool:
    is_decorated = piece[-1].lstrip().startswith("@")
    return (
        not is_code(line)
        or indent_of(line) > indent_of(piece[0])
        or is_decorated
        or bool(_CONTINUATION.match(line.lstrip()))
    )


_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom

_BLOCK_PRIORITY = {"warning": -1, "prose": 0, "open": 1, "fenced": 2}


def check_code(sandbox: Sandbox, exchange: Exchange, reference: str) -> Verdict:
    task = json.loads(reference)
    name, stub_lines = task["entry_point"], task["stub"].split("\n")
    stub = parsed(stub_lines) or statements_in([*stub_lines, "    pass"])
    blocks = blocks_in(exchange.response)
    answer = _whole_function(blocks, name) or _completed_stub(blocks, stub, name)
    if not answer:
        return Verdict(score=0.0)
    # The stub has imports and helpers that an answer may take for granted. The tests get those helpers unchanged.
    given = [each for each in stub if _name_of(each) != name]
    helpers = [ast.unparse(each) for each in given if isinstance(each, ast.FunctionDef)]
    needed = _without_examples(answer, name)
    if sandbox.passes([*helpers, task["tests"], f"check({name})"], setup=_sources(given + needed)):
        return Verdict(score=1.0)
    if missing := _missing_packages(needed, name):
        return Verdict("unparsed", detail=f"the function uses {min(missing)}, which the sandbox lacks")
    return Verdict(score=0.0)


def _whole_function(blocks: list[Block], name: str) -> list[ast.stmt]:
    """The response's statements if they define `name`. A name defined twice is taken from the best kind of block."""
    found = [
        (_BLOCK_PRIORITY[block.kind], each)
        for block in blocks
        for each in statements_in(block.lines)
        if not _is_empty_function(each)
    ]
    found = [(priority, each) for priority, each in found if not _overwrites(each, name)]
    best = {_name_of(each): priority for priority, each in sorted(found, key=lambda pair: pair[0])}
    kept = [each for priority, each in found if not _name_of(each) or priority == best[_name_of(each)]]
    if name in best:
        return kept
    # Models often define it as a method, in LeetCode style.
    owners = [each.name for each in kept if isinstance(each, ast.ClassDef) and name in map(_name_of, each.body)]
    return kept + parsed([f"{name} = {owners[-1]}().{name}"]) if owners else []


def _overwrites(statement: ast.stmt, name: str) -> bool:
    """Whether this is a usage example that rebinds the function's name, such as `total = total([1, 2])`."""
    call = statement.value if isinstance(statement, ast.Assign) and _name_of(statement) == name else None
    return isinstance(call, ast.Call) and getattr(call.func, "id", "") == name


def _completed_stub(blocks: list[Block], stub: list[ast.stmt], name: str) -> list[ast.stmt]:
    """For a response that gives only a function body: the stub's function completed with the last such body."""
    functions = [each for each in stub if isinstance(each, ast.FunctionDef) and each.name == name]
    bodies = [(block, body) for block in blocks if (body := _body_in(block.lines))]
    returning = [each for each in bodies if _returns(each[1])]
    if not functions or not bodies:
        return []
    block, body = max(reversed(returning) if returning else bodies, key=lambda each: each[0].kind == "fenced")
    function = functions[-1]
    function.body = [each for each in function.body if not _is_placeholder(each)] + body
    around = [each for other in blocks for each in statements_in(other.lines) if other is not block]
    helpers = [each for each in statements_in(block.lines) if isinstance(each, _DEFINITIONS) and not each.col_offset]
    return [each for each in around + helpers if not _is_empty_function(each)] + [function]


def _body_in(lines: list[str]) -> list[ast.stmt]:
    code = list(dropwhile(lambda line: not is_code(line), lines))
    # Prose may come before and after an indented body.
    from_indent = dropwhile(lambda line: not (indent_of(line) and is_code(line)), code)
    indented = list(takewhile(lambda line: indent_of(line) or not is_code(line), from_indent))
    # A service may strip the first line's indentation.
    restored = ["    " + line for line in code[:1]] + code[1:]
    if code and indent_of(code[0]):
        return parsed(indented)
    if whole := parsed(code) or parsed(restored):
        return [] if all(isinstance(each, _DEFINITIONS) for each in whole) else whole
    # This body belongs to another function, which does not parse, and not to the stub.
    if any(line.startswith(("def ", "class ")) for line in takewhile(lambda line: not indent_of(line), code)):
        return []
    return parsed(indented) or parsed([line for line in code if line.startswith("return ")][-1:])


def _returns(statements: list[ast.stmt]) -> bool:
    outer = (each for each in statements if not isinstance(each, _DEFINITIONS))
    return any(isinstance(node, ast.Return | ast.Yield) for each in outer for node in ast.walk(each))


def _without_examples(statements: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Drop usage examples that call the function, even indirectly. They could fail, hang or leave state behind."""
    callers, kept = {name}, []
    for statement in statements:
        calls = not callers.isdisjoint(_names_in(statement))
        if calls and isinstance(statement, ast.FunctionDef | ast.ClassDef):
            callers.add(statement.name)
        if isinstance(statement, _DEFINITIONS) or _name_of(statement) == name or not calls or _sets_up(statement):
            kept.append(statement)
    return kept


def _sets_up(statement: ast.stmt) -> bool:
    """Whether this is an assignment like `count.cache = {}`, which names the function without calling it."""
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return isinstance(statement, ast.Assign) and all(getattr(each, "id", "") in ("dict", "set") for each in calls)


def _sources(statements: list[ast.stmt]) -> list[str]:
    """Unparse the statements. Each runs separately, so each needs its own `from __future__ import annotations`."""
    is_deferred = any(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in statements)
    return ["from __future__ import annotations\n" * is_deferred + ast.unparse(each) for each in statements]


def _missing_packages(statements: list[ast.stmt], name: str) -> set[str]:
    """Installed packages that the function uses but the sandbox lacks. Any other import is the model's mistake."""
    used = {name}
    for statement in reversed(statements):
        if isinstance(statement, ast.FunctionDef) and statement.name in used:
            used |= _names_in(statement)
    imported = {
        ((node.module or "") if isinstance(node, ast.ImportFrom) else alias.name).partition(".")[0]
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (alias.asname or alias.name).partition(".")[0] in used
    }
    others = imported - sys.stdlib_module_names - {"numpy"}
    return others and others & _installed()


@cache
def _installed() -> set[str]:
    return set(packages_distributions())


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _name_of(statement: ast.stmt) -> str:
    """The name that the statement defines or assigns to, or an empty string."""
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        return target.id
    return statement.name if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ""


def _is_empty_function(statement: ast.stmt) -> bool:
    """Whether this is a function with only a placeholder body, such as a copy of the stub."""
    return isinstance(statement, ast.FunctionDef) and all(map(_is_placeholder, statement.body))


def _is_placeholder(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Raise):
        return "NotImplementedError" in _names_in(statement)
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )
