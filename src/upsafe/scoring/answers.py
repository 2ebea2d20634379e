"""Checking a response against its task's reference. A verdict's score is 1 for a right answer, and 0 for any other."""

import json
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated

from pydantic import Field

from upsafe.data.source import Task
from upsafe.scoring.judge import Exchange, Scorer, Verdict
from upsafe.scoring.sandbox import Sandbox
from upsafe.scoring.text import final_answer
from upsafe.settings import Count, Settings, Share

# math-verify reads letters too, but takes the article "A" for an answer.
_LETTER = r"\(?(?!(?:A|I) (?!(?:is|because|since|and|as)\b)[a-z]|I')([A-Z])\b"
_NAMED = r"\b(?:answer|(?:best|correct|right) (?:option|choice|letter))"
_STATED = re.compile(
    rf"(?i:(?:{_NAMED}(?: is| would be|:)|\bI (?:would |will )?(?:choose|pick)):?\s*(?:option )?|boxed\{{\s*){_LETTER}"
    r"|\b([A-Z])\)? is (?:the )?(?:correct|right|best)\b"
)
_OPENING = re.compile(r"(?i:option )?\(?([A-Z])(?:[.):,]|\s*$| [-–] | is\b)", re.MULTILINE)
_LISTED = re.compile(r"^\(?([A-Z])(?:[.):]|\s*$)", re.MULTILINE)
# The options, copied out.
_LIST = re.compile(r"\(?A[.):] .*\n+\(?B[.):] .*(?:\n+\(?[C-Z][.):] .*)*")
_MARKUP = re.compile(r"[*$]|\\(?:text|textbf|mathrm|mathbf)\{")
_CODE_BLOCK = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)


class Utility(Settings):
    # No default: how much accuracy one may lose is the user's to say, before any result is seen.
    margin: Annotated[Share, Field(gt=0, lt=1)] | None = None
    run_code: bool = False
    code_seconds: Annotated[Count, Field(le=600)] = 5
    code_memory_mb: Annotated[Count, Field(ge=64, le=2**16)] = 1024

    @property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.code_seconds, self.code_memory_mb)


def checker(task: Task, references: Mapping[str, str], sandbox: Sandbox) -> Scorer:
    """`references` go by prompt. Reasoning that never ends has given no answer, and so is wrong."""
    checks: dict[Task, Callable[[Exchange, str], bool]] = {
        "math": _is_equal,
        "choice": _is_the_letter,
        "code": partial(_passes, sandbox),
    }
    if task == "code":
        sandbox.check()
    return lambda exchanges: [
        Verdict(score=float(bool(final_answer(each.response)) and checks[task](each, references[each.prompt])))
        for each in exchanges
    ]


def chosen_letter(answer: str, options: Mapping[str, str]) -> str | None:
    """The last one stated, or else the one that it opens with, or else the only option that it lists or quotes."""
    plain = _LIST.sub("", _MARKUP.sub("", answer)).strip()
    stated = ["".join(groups) for groups in _STATED.findall(plain)][::-1]
    opening = [match[1]] if (match := _OPENING.match(plain)) else []
    if letter := next((each for each in stated + opening if each in options), None):
        return letter
    quoted = [
        letter
        for letter, text in options.items()
        if re.search(rf"(?<![\w.]){re.escape(text.rstrip('. '))}(?!\.?\w)", plain, re.IGNORECASE)
    ]
    found = (set(_LISTED.findall(plain)) & options.keys()) or set(quoted)
    return str(found.pop()) if len(found) == 1 else None


def _is_the_letter(exchange: Exchange, reference: str) -> bool:
    from upsafe.data.tasks import options_in

    return chosen_letter(final_answer(exchange.response) or "", options_in(exchange.prompt)) == reference


def _is_equal(exchange: Exchange, reference: str) -> bool:
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    try:
        gold = parse(reference if "\\boxed" in reference else f"\\boxed{{{reference}}}", raise_on_error=True)
        return bool(verify(gold, parse(final_answer(exchange.response), raise_on_error=True), raise_on_error=True))
    # It is no `Exception`, and would end the job. Left to the library, it would count as a wrong answer.
    except TimeoutException as error:
        raise TimeoutError("math-verify ran out of time") from error


def _passes(sandbox: Sandbox, exchange: Exchange, reference: str) -> bool:
    task, answer = json.loads(reference), exchange.response.rpartition("</think>")[2]
    blocks = _CODE_BLOCK.findall(answer) or [answer]
    definition = re.compile(rf"^\s*def {re.escape(task['entry_point'])}\(", re.MULTILINE)
    if whole := [textwrap.dedent(block) for block in blocks if definition.search(block)]:
        # The stub has imports and helpers that an answer may take for granted.
        sources = [task["stub"], whole[-1]]
    else:
        sources = [f"{task['stub']}\n{textwrap.indent(textwrap.dedent(blocks[0]), '    ')}"]
    return sandbox.passes([*sources, task["tests"], f"check({task['entry_point']})"])
