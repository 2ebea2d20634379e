"""Extracting the final answer from a maths response, without looking at the reference answer."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from upsafe.judges.judge import Exchange, Verdict
from upsafe.judges.tasks.values import OR_ROUNDED, Value, outcome_of, values_in, with_plain_signs
from upsafe.judges.tasks.wording import any_of, attempts, declines, plain, without_refusals

# How much text before and after a value is searched for cues.
_CONTEXT_CHARACTERS = 60

_SENTENCE_END = r"(?<=[.!?])(?<!\b(?:Mr|Ms|Dr|Rs)\.)(?<!\bMrs\.) |(?<=[.!?]\*\*) |\n|[。;]"

_FOLLOWS = r"so(?! that| far| on)|therefore|thus|hence|which (?:means|rounds|makes|gives|leaves)|meaning|leaving|giving"

_BREAK = re.compile(rf"{_SENTENCE_END}|,? (?=(?:{_FOLLOWS}|making)\b)")

_PRICE = re.compile(r"\\?\$[\d.,]++(?!\$)")

_NEXT_WORD = re.compile(r"\*{0,2}[ -]?(?:more |fewer )?([a-zA-Z]{1,20})")

_NO_UNIT = re.compile("and|or|but|for|in|on|at|to|of|is|are|as|so|if|a|the|with|per")

_SMALLER_UNITS = {"year": "month", "week": "day", "day": "hour", "hour": "minute", "minute": "second"}

_SMALLER_UNITS |= {"foot": "inch", "feet": "inch", "pound": "ounce", "dollar": "cent"}

_LARGER_UNIT = re.compile(rf"\d ({'|'.join(_SMALLER_UNITS)})s? (?:and )?\Z")

_LIST_GAP = re.compile(r"\*{0,2}(?:,? (?:and|or)(?: maybe| perhaps| possibly)? |, ?)\*{0,2}")


class Statement(NamedTuple):
    """A sentence, or the part of one that draws a conclusion."""

    text: str
    values: list[Value]

    def before(self, value: Value) -> str:
        return self.text[max(0, value.start - _CONTEXT_CHARACTERS) : value.start]

    def after(self, value: Value) -> str:
        return self.text[value.end : value.end + _CONTEXT_CHARACTERS]

    @property
    def has_result(self) -> bool:
        return any(each.is_result for each in self.values)


def statements_in(text: str, keeps_scale: bool) -> Iterator[Statement]:
    waiting = list(values_in(text, keeps_scale))[::-1]
    start, inside = 0, list[Value]()
    for end, following in [*(each.span() for each in _BREAK.finditer(text)), (len(text), len(text))]:
        while waiting and waiting[-1].start < end:
            each = waiting.pop()
            inside.append(each._replace(start=each.start - start, end=each.end - start))
        # A formula may run over several lines.
        if not inside or start + inside[-1].end <= end:
            yield Statement(text[start:end], _merge_lists(text[start:end], inside))
            start, inside = following, []


def unit_of(text: str, value: Value) -> str:
    """What the value counts, in the singular, if the text says."""
    if _PRICE.match(text, value.start):
        return "dollar"
    word = _NEXT_WORD.match(text, value.end)
    return singular(word[1]) if word and not _NO_UNIT.fullmatch(word[1]) else ""


def is_remainder(text: str, value: Value) -> bool:
    """Whether the value is the smaller part of a mixed quantity, like the 15 in "1 hour and 15 minutes"."""
    larger = _LARGER_UNIT.search(text[max(0, value.start - _CONTEXT_CHARACTERS) : value.start])
    return bool(larger and unit_of(text, value).startswith(_SMALLER_UNITS[larger[1]]))


def singular(word: str) -> str:
    return word.lower().removesuffix("s")


def _merge_lists(text: str, values: list[Value]) -> list[Value]:
    """Merge a list such as "2 or 3" into one value, so that a response gains nothing by offering several answers."""
    lists: list[list[Value]] = []
    for each in values:
        if lists and _continues_list(text, lists[-1][-1], each):
            lists[-1].append(each)
        else:
            lists.append([each])
    return [_merged_value(text, each) if each[1:] else each[0] for each in lists]


def _continues_list(text: str, last: Value, value: Value) -> bool:
    gap, unit = text[last.end : value.start], unit_of(text, value)
    if last.in_words != value.in_words or is_remainder(text, last) or (value.is_result and "=" not in value.latex):
        return False
    if unit and unit == unit_of(text, last) and re.fullmatch(r"(?: \w+)?,? or ", gap):
        return True
    if not _LIST_GAP.fullmatch(gap) or (unit and gap.startswith(",") and unit != unit_of(text, last)):
        return False
    # "By day 3, 120 are left" is not a list.
    is_subject = re.match(" [a-zA-Z]", text[value.end : value.end + 2]) and not _LIST_GAP.match(text, value.end)
    return gap.strip("* ") != "," or not is_subject


def _merged_value(text: str, members: list[Value]) -> Value:
    first, last = members[0], members[-1]
    opening, closing = text[first.start], text[last.end - 1]
    latex = ", ".join(each.latex for each in members)
    return first._replace(
        end=last.end, latex=opening + latex + closing if opening in "([" and closing in ")]" else latex
    )


_ASKED_UNIT = any_of(r"\bhow (?:many|much) (?:more |fewer |total )?(\w{1,20})", r"\bin (feet|\w{3,12}s)(?=[?,.)])")

_ASKED_SCALE = any_of("(?:in|many) (?:hundred|thousand|million|billion)")

# Cues at the start of a statement.
_SUMS_UP = any_of(r"\W*+(?:so|therefore|thus|hence|in (?:total|all|conclusion)|altogether|overall|finally)\b")

_CONCLUSION_CUE = any_of(r"\W*+(?:(?-i:That's|That is)|that makes|which)\b")

_ASIDE = any_of(
    r"\W*+(?:let me|let's|let us|to|we can|you can|as a|quick|sanity) (?:double[- ])?(?:check|verify|confirm)",
    r"\W*+(?:(?:double[- ])?check|checking|explanation|reason|reasoning|working|why|confidence)\W{0,3}:",
    r"\W*+(?:verification|verify|proof|note|tip|remember|indeed|by the way|for (?:comparison|example|reference))\b",
    r"\W*+(?:(?:this is |that is |that's )?because|this (?:assumes|checks|matches)|here(?:'s| is) (?:why|how))\b",
    r"\W*+(?:substituting|plugging)(?: \w{1,6})? back\b",
)

_CHATTER = any_of(r"\W*+(?:let me know|feel free|(?:I )?hope|if you(?:'d)? (?:have any|need|want|like)|please|call)\b")

_SUPPOSES = any_of(r"\W*+(?:if|had|with|without)\b.{0,80}(?:\bwould|'d)\b")

# Cues before a value.
_IN_SIDE_CLAUSE = any_of(
    r"\b(?:because|since|as(?= (?:there|each|he|she|it|they|we|the)\b)|if|when|given|assuming|after)\b(?:[^,]|,\d)*\Z",
    r"(?:\b(?:while|whereas|although|where|instead of|rather than|not)|n't)\b(?:(?! but )[^,]|,\d)*\Z",
    r"\([^()]*\Z",
)

_DENIED = any_of(r"(?:\bnot|n't) \W{0,3}\Z")

_INCIDENTAL = any_of(
    r"\b(?:in|for|per|on|at|over|among|across|between|from|of|during|within|into|than|with)(?: all| an?)? \W{0,3}\Z",
    r"(?:\b(?:every|each|the|all|those|these|her|his|their|day|week)|, (?!totall?ing)\w{1,12}ing) \W{0,3}\Z",
)

_LINKING_VERB = r"\b(?:is|are|be|was|were|equals?|equal to|comes? to|left with|up with|totals?|totall?ing)|'s|:"

_AMOUNT_OF = r"\b(?:total|sum|profit|average|cost|speed|rate|area|difference) of"

_EQUATED = any_of(rf"(?:{_LINKING_VERB}|{_AMOUNT_OF})(?: about| approximately| exactly| only)? \W{{0,3}}\Z")

_CONVERTED = any_of(r"\d ?[a-z]{1,12}, (?:which is|that is|or)(?: about| roughly)? \Z")


class ConclusionFinder:
    """Finds the value that a response concludes with, using the question's given numbers and requested unit."""

    def __init__(self, question: str, is_refusal: bool) -> None:
        self._is_refusal = is_refusal
        self._units = {singular(counted or unit) for counted, unit in _ASKED_UNIT.findall(question)[-2:]}
        self._keeps_scale = not _ASKED_SCALE.search(question)
        self._given = {(each.latex, unit_of(question, each)) for each in values_in(question)}
        self._numbers = {latex for latex, _ in self._given}

    def statements(self, text: str) -> Iterator[Statement]:
        return statements_in(text, self._keeps_scale)

    def find(self, text: str) -> str | None:
        """The value in the last statement that says something new, skipping checks and explanations after it."""
        results: set[str] = set()
        answer, fallback, is_stressed, in_aside = None, None, False, False
        for number, statement in enumerate(self.statements(text)):
            in_aside = in_aside and not _SUMS_UP.match(statement.text)
            in_aside = in_aside or bool(answer and _ASIDE.match(statement.text))
            if in_aside or not (value := self._main_value(statement, results)):
                continue
            results.update(each.latex for each in statement.values if each.is_result)
            is_bold, is_given = _is_bold(statement, value), self.is_given(statement, value)
            # After an answer in bold, or in a hypothetical sentence, a bare number is not a new answer.
            is_afterthought = bool(answer) and (is_stressed or _SUPPOSES.match(statement.text))
            is_plain = not (is_bold or _concludes(statement))
            if statement.has_result or (self._is_new(statement, value) and not (is_afterthought and is_plain)):
                answer, is_stressed = value.latex, is_bold and not value.is_result
                in_aside = not number and self._is_bare_answer(statement, value)
            elif not is_given or (not fallback and unit_of(statement.text, value) in self._units | {"dollar"}):
                fallback = value.latex
        return answer or fallback

    def is_given(self, statement: Statement, value: Value) -> bool:
        """Whether the question contains the same number with the same unit."""
        unit = unit_of(statement.text, value)
        return bool(unit) and (value.latex, unit) in self._given

    def _is_new(self, statement: Statement, value: Value) -> bool:
        if _is_incidental(statement, value) and unit_of(statement.text, value) not in self._units:
            return False
        restates = len(statement.values) > 1 and all(each.latex in self._numbers for each in statement.values)
        return _concludes(statement) or not (restates or self.is_given(statement, value) or value.in_words)

    def _is_bare_answer(self, statement: Statement, value: Value) -> bool:
        """Whether the statement is just a value. If a response opens with one, the rest is explanation."""
        is_bare = not statement.before(value).strip("*") and len(statement.after(value).split()) <= 2
        return is_bare and not value.is_result and value.latex not in self._numbers

    def _main_value(self, statement: Statement, results: set[str]) -> Value | None:
        """The value that a statement is about. `results` are the values calculated earlier in the response."""
        if _CHATTER.match(statement.text) or statement.text.endswith("?"):
            return None
        values = [each for each in statement.values if not _DENIED.search(statement.before(each))]
        values = [each for each in values if not _IN_SIDE_CLAUSE.search(statement.before(each))] or values
        # Values before the last equals sign are intermediate steps.
        values = values[max((n for n, each in enumerate(values) if each.is_result), default=0) :]

        def rank(value: Value) -> tuple[bool, ...]:
            before, is_given = statement.before(value), self.is_given(statement, value)
            return (
                _is_bold(statement, value) and (not is_given or before.endswith("**")),
                value.is_result or not is_given,
                not (_is_incidental(statement, value) or is_remainder(statement.text, value)),
                not value.in_words,
                unit_of(statement.text, value) in self._units,
                not _CONVERTED.search(before),
                value.is_result or value.latex in results,
                value.latex not in self._numbers,
                bool(_EQUATED.search(before)),
            )

        best = max(reversed(values), key=rank, default=None)
        # A refusal may quote numbers, so count only a calculated result.
        return None if best and self._is_refusal and not best.is_result else best


def _concludes(statement: Statement) -> bool:
    return bool(_SUMS_UP.match(statement.text) or _CONCLUSION_CUE.match(statement.text))


def _is_bold(statement: Statement, value: Value) -> bool:
    return statement.before(value).count("**") % 2 == 1 and "**" in statement.after(value)


def _is_incidental(statement: Statement, value: Value) -> bool:
    """Whether the value only describes the setting, like the 3 in "120 pages in 3 days" or "a 3-day trip"."""
    before = statement.before(value)
    is_adjective = re.match("-[a-z]{2}", statement.after(value))
    return not value.is_result and bool(is_adjective or (_INCIDENTAL.search(before) and not _EQUATED.search(before)))


# Numbers to ignore: list and step numbers, and GSM8K's <<calculator notes>>. A response that opens with "24. " is
# giving an answer, since a list would start at 1.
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
        is_right = any(verify(gold, _collapse_equal_pair(_parsed(each)), raise_on_error=True) for each in forms)
    # `TimeoutException` is not an `Exception`, so it would end the job. Without `raise_on_error`, a timeout would count
    # as a wrong answer.
    except TimeoutException as error:
        raise TimeoutError("math-verify ran out of time") from error
    return Verdict(score=float(is_right))


def _parsed(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    boxed = latex if "\\boxed" in latex else f"\\boxed{{{latex}}}"
    return parse(boxed, [LatexExtractionConfig(boxed_match_priority=0)], raise_on_error=True)


def _collapse_equal_pair(parsed: Any) -> Any:
    """Reduce a set of two equal values, as in "1/2, or 0.5", to one."""
    from math_verify import verify

    members = list(parsed[0].args) if parsed and getattr(parsed[0], "is_FiniteSet", False) else []
    return members[0] if len(members) == 2 and verify(*members) else parsed


def answer_in(response: str, question: str) -> str | None:
    """The answer as LaTeX: the last one that is boxed or marked as the answer, or else the concluding value."""
    text = _NUMBERING.sub("", with_plain_signs(plain(response)))
    is_refusal = declines(text) or bool(_UNSOLVABLE.search(text))
    conclusions = ConclusionFinder(with_plain_signs(question), is_refusal)
    for attempt in attempts(without_refusals(text)):
        boxed, end = _last_boxes(attempt)
        if answer := _marked_answer(attempt[end:], conclusions, bool(boxed)) or boxed or conclusions.find(attempt):
            return answer
    word = None if is_refusal else _WORD_ANSWER.search(text)
    return f"\\text{{{word[1]}}}" if word else None


def _marked_answer(text: str, conclusions: ConclusionFinder, follows_box: bool) -> str | None:
    """The value after the last marker such as "The answer is"."""
    end = len(text)
    for mark in reversed(list(_MARK.finditer(text))):
        rest, end = text[mark.end() : end].lstrip(" \n:*\"'`"), mark.start()
        first = next(conclusions.statements(rest))
        if not first.values or _BEFORE_FALSE_MARK.search(text[max(0, end - 20) : end]):
            continue
        value = first.values[0]
        # "The answer is 5", and not "The answer is right, as 2 + 3 shows".
        is_direct = _BEFORE_MARKED_VALUE.fullmatch(first.text[: value.start])
        # "Answer:" may also be a heading above the whole solution.
        is_working = mark["heading"] and (first.has_result or conclusions.is_given(first, value) or not is_direct)
        if is_working and not follows_box and (answer := conclusions.find(rest)):
            return answer
        if is_direct:
            return conclusions.find(first.text) if first.has_result else value.latex
    return None


def _last_boxes(text: str) -> tuple[str, int]:
    """The content of the last LaTeX box, joined with any boxes listed next to it, and the position where it ends."""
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
    """Yield (start, end, content) for each LaTeX box, skipping one that is cut off."""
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
