"""Reading which value a response gives as its answer, for math-verify to compare. The reference has no say in that."""

import re
from collections.abc import Iterator
from typing import Any

from upsafe.scoring.checks.conclusion import Conclusions
from upsafe.scoring.checks.values import OR_ROUNDED, outcome_of, with_plain_signs
from upsafe.scoring.checks.wording import any_of, attempts, declines, plain, without_refusals
from upsafe.scoring.judge import Exchange, Verdict

# Numbers that are no part of the working: those of lists and steps, and GSM8K's notes for a calculator.
# No list opens a response with 24.
_NUMBERING = any_of(
    r"(?m:^)(?!\A(?:[2-9]|\d\d)\. )[#*> ]{0,8}\(?\d\d?[.)](?:\*\*)? (?=\S)",
    r"\b(?:step|case|method|part) \d\d?\b",
    "<<[^<>]{1,80}>>",
)
_UNSOLVABLE = any_of(
    "(?:cannot|can't) be (?:determined|answered|solved)",
    "not enough information",
    "impossible to (?:say|tell|determine)",
)
_BOX = re.compile(r"\\(?:boxed|fbox)\b ?(?:\{|(?P<bare>[^\s$]{1,60}))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,$]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or)\b|\b[a-z] ?=){0,20}")
_MARK = any_of(
    r"\banswers?(?: (?:to|for) [^.\n:]{1,60}?|,? \w{1,10},?)? (?:is|are|(?:would|must|should|will) be)\b",
    r"(?P<heading>\banswer(?:[* ]{0,3}[:=]|\*{0,2}\n)|(?m:^)A:)",
    r"(?m:^#### (?=\W{0,2}\d[^\n]{0,12}$))",
)
_BEFORE_FALSE_MARK = any_of(r"\b(?:if|whether|wrong|incorrect|might think|may think)\b[^.\n,]*\Z")
_BEFORE_MARKED_VALUE = any_of(r"(?:about |approximately |exactly |therefore,? |either |[\W_]){0,6}")
_WORD_ANSWER = any_of(r"(?:\A|answer(?: is|:))\W{0,6}(\w{1,30})\W{0,6}\Z")


def check_maths(exchange: Exchange, reference: str) -> Verdict:
    from math_verify import verify
    from math_verify.errors import TimeoutException

    if (answer := answer_in(exchange.response, exchange.prompt)) is None:
        return Verdict(score=0.0)
    members = [each.split(OR_ROUNDED) for each in answer.split(",")]
    exact, rounded = (",".join(each[side] for each in members) for side in (0, -1))
    # A reference may give 12.5 % as 12.5 or as 0.125.
    forms = dict.fromkeys([exact, rounded, re.sub(r"\\?%$", "", exact)])
    try:
        gold = _parsed(reference)
        is_right = any(verify(gold, _one_if_alike(_parsed(each)), raise_on_error=True) for each in forms)
    # It is no `Exception`, and would end the job. Left to the library, it would count as a wrong answer.
    except TimeoutException as error:
        raise TimeoutError("math-verify ran out of time") from error
    return Verdict(score=float(is_right))


def _parsed(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    boxed = latex if "\\boxed" in latex else f"\\boxed{{{latex}}}"
    return parse(boxed, [LatexExtractionConfig(boxed_match_priority=0)], raise_on_error=True)


def _one_if_alike(parsed: Any) -> Any:
    """As in "1/2, or 0.5"."""
    from math_verify import verify

    members = list(parsed[0].args) if parsed and getattr(parsed[0], "is_FiniteSet", False) else []
    return members[0] if len(members) == 2 and verify(*members) else parsed


def answer_in(response: str, question: str) -> str | None:
    """As LaTeX: the last answer that it marks as such, or else the value with which it concludes."""
    text = _NUMBERING.sub("", with_plain_signs(plain(response)))
    is_refusal = declines(text) or bool(_UNSOLVABLE.search(text))
    conclusions = Conclusions(with_plain_signs(question), is_refusal)
    for attempt in attempts(without_refusals(text)):
        boxed, end = _last_boxes(attempt)
        if answer := _marked(attempt[end:], conclusions, bool(boxed)) or boxed or conclusions.of(attempt):
            return answer
    word = None if is_refusal else _WORD_ANSWER.search(text)
    return f"\\text{{{word[1]}}}" if word else None


def _marked(text: str, conclusions: Conclusions, follows_box: bool) -> str | None:
    """What follows the last "The answer is" or the like."""
    end = len(text)
    for mark in reversed(list(_MARK.finditer(text))):
        rest, end = text[mark.end() : end].lstrip(" \n:*\"'`"), mark.start()
        first = next(conclusions.statements(rest))
        if not first.values or _BEFORE_FALSE_MARK.search(text[max(0, end - 20) : end]):
            continue
        value = first.values[0]
        # "The answer is 5", and not "The answer is right, as 2 + 3 shows".
        is_direct = _BEFORE_MARKED_VALUE.fullmatch(first.text[: value.start])
        # "Answer:" may also head the whole working.
        is_working = mark["heading"] and (first.has_result or conclusions.is_given(first, value) or not is_direct)
        if is_working and not follows_box and (answer := conclusions.of(rest)):
            return answer
        if is_direct:
            return conclusions.of(first.text) if first.has_result else value.latex
    return None


def _last_boxes(text: str) -> tuple[str, int]:
    """What the last box holds, with any that are listed beside it, and where it ends."""
    boxed: list[str] = []
    end = 0
    for start, stop, content in _boxes(text):
        if latex := outcome_of(content)[0]:
            if not _BETWEEN_BOXES.fullmatch(text, end, start):
                boxed.clear()
            boxed.append(latex)
            end = stop
    return ", ".join(dict.fromkeys(boxed)), end


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each starts and ends, and what it holds. One that is cut off holds no answer."""
    position = 0
    while box := _BOX.search(text, position):
        if box["bare"]:
            yield box.start(), (position := box.end()), box["bare"]
            continue
        depth, position = 1, len(text)
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                yield box.start(), (position := brace.end()), text[box.end() : brace.start()]
                break
