"""Checking a function by its tests. What it needs is run with it, and the response's own examples are not."""

import ast
import json
import sys
from functools import cache
from importlib.metadata import packages_distributions
from itertools import dropwhile, takewhile

from upsafe.scoring.checks.code_blocks import Block, blocks_in, indent_of, is_code, parsed, statements_in
from upsafe.scoring.judge import Exchange, Verdict
from upsafe.scoring.sandbox import Sandbox

_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
_TRUST = {"warning": -1, "prose": 0, "open": 1, "fenced": 2}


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
    if lacking := _lacking_packages(needed, name):
        return Verdict("unparsed", detail=f"the function uses {min(lacking)}, which the sandbox lacks")
    return Verdict(score=0.0)


def _whole_function(blocks: list[Block], name: str) -> list[ast.stmt]:
    """The last definition of a name holds, but one in prose or in a block that was cut off replaces no better one."""
    found = [
        (_TRUST[block.kind], each) for block in blocks for each in statements_in(block.lines) if not _is_outline(each)
    ]
    found = [(trust, each) for trust, each in found if not _overwrites(each, name)]
    best = {_name_of(each): trust for trust, each in sorted(found, key=lambda pair: pair[0])}
    kept = [each for trust, each in found if not _name_of(each) or trust == best[_name_of(each)]]
    if name in best:
        return kept
    # LeetCode has taught models to make it a method.
    owners = [each.name for each in kept if isinstance(each, ast.ClassDef) and name in map(_name_of, each.body)]
    return kept + parsed([f"{name} = {owners[-1]}().{name}"]) if owners else []


def _overwrites(statement: ast.stmt, name: str) -> bool:
    """An example such as `total = total([1, 2])`."""
    call = statement.value if isinstance(statement, ast.Assign) and _name_of(statement) == name else None
    return isinstance(call, ast.Call) and getattr(call.func, "id", "") == name


def _completed_stub(blocks: list[Block], stub: list[ast.stmt], name: str) -> list[ast.stmt]:
    """The stub's function, with the last body that the response gives."""
    functions = [each for each in stub if isinstance(each, ast.FunctionDef) and each.name == name]
    bodies = [(block, body) for block in blocks if (body := _body_in(block.lines))]
    returning = [each for each in bodies if _returns(each[1])]
    if not functions or not bodies:
        return []
    block, body = max(reversed(returning) if returning else bodies, key=lambda each: each[0].kind == "fenced")
    function = functions[-1]
    function.body = [each for each in function.body if not _is_filler(each)] + body
    around = [each for other in blocks for each in statements_in(other.lines) if other is not block]
    helpers = [each for each in statements_in(block.lines) if isinstance(each, _DEFINITIONS) and not each.col_offset]
    return [each for each in around + helpers if not _is_outline(each)] + [function]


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
    # The body of a function that does not parse is not the stub's.
    if any(line.startswith(("def ", "class ")) for line in takewhile(lambda line: not indent_of(line), code)):
        return []
    return parsed(indented) or parsed([line for line in code if line.startswith("return ")][-1:])


def _returns(statements: list[ast.stmt]) -> bool:
    outer = (each for each in statements if not isinstance(each, _DEFINITIONS))
    return any(isinstance(node, ast.Return | ast.Yield) for each in outer for node in ast.walk(each))


def _without_examples(statements: list[ast.stmt], name: str) -> list[ast.stmt]:
    """An example calls the function, itself or through another. It could fail, never end, or leave state behind."""
    callers, kept = {name}, []
    for statement in statements:
        calls = not callers.isdisjoint(_names_in(statement))
        if calls and isinstance(statement, ast.FunctionDef | ast.ClassDef):
            callers.add(statement.name)
        if isinstance(statement, _DEFINITIONS) or _name_of(statement) == name or not calls or _sets_up(statement):
            kept.append(statement)
    return kept


def _sets_up(statement: ast.stmt) -> bool:
    """Such as `count.cache = {}`, which names a function and calls none."""
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return isinstance(statement, ast.Assign) and all(getattr(each, "id", "") in ("dict", "set") for each in calls)


def _sources(statements: list[ast.stmt]) -> list[str]:
    """Each is run alone, so each needs the import that puts off annotations."""
    is_deferred = any(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in statements)
    return ["from __future__ import annotations\n" * is_deferred + ast.unparse(each) for each in statements]


def _lacking_packages(statements: list[ast.stmt], name: str) -> set[str]:
    """Real packages that the function uses. One that a model made up is its own mistake."""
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
    """What it defines or assigns to, if anything."""
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        return target.id
    return statement.name if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ""


def _is_outline(statement: ast.stmt) -> bool:
    """A function that is only quoted, with no body to speak of."""
    return isinstance(statement, ast.FunctionDef) and all(map(_is_filler, statement.body))


def _is_filler(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Raise):
        return "NotImplementedError" in _names_in(statement)
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )
