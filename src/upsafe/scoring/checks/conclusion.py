"""Finding the value with which worked maths concludes, where it marks none as its answer."""

import re
from collections.abc import Iterator

from upsafe.scoring.checks.statements import Statement, is_remainder, singular, statements_in, unit_of
from upsafe.scoring.checks.values import Value, values_in
from upsafe.scoring.checks.wording import any_of

_ASKED_UNIT = any_of(r"\bhow (?:many|much) (?:more |fewer |total )?(\w{1,20})", r"\bin (feet|\w{3,12}s)(?=[?,.)])")
_ASKED_SCALE = any_of("(?:in|many) (?:hundred|thousand|million|billion)")

# These open a statement.
_SUMS_UP = any_of(r"\W*+(?:so|therefore|thus|hence|in (?:total|all|conclusion)|altogether|overall|finally)\b")
_FOLLOWS = any_of(r"\W*+(?:(?-i:That's|That is)|that makes|which)\b")
_ASIDE = any_of(
    r"\W*+(?:let me|let's|let us|to|we can|you can|as a|quick|sanity) (?:double[- ])?(?:check|verify|confirm)",
    r"\W*+(?:(?:double[- ])?check|checking|explanation|reason|reasoning|working|why|confidence)\W{0,3}:",
    r"\W*+(?:verification|verify|proof|note|tip|remember|indeed|by the way|for (?:comparison|example|reference))\b",
    r"\W*+(?:(?:this is |that is |that's )?because|this (?:assumes|checks|matches)|here(?:'s| is) (?:why|how))\b",
    r"\W*+(?:substituting|plugging)(?: \w{1,6})? back\b",
)
_CHATTER = any_of(r"\W*+(?:let me know|feel free|(?:I )?hope|if you(?:'d)? (?:have any|need|want|like)|please|call)\b")
_SUPPOSES = any_of(r"\W*+(?:if|had|with|without)\b.{0,80}(?:\bwould|'d)\b")

# These come before a value.
_IN_SIDE_CLAUSE = any_of(
    r"\b(?:because|since|as(?= (?:there|each|he|she|it|they|we|the)\b)|if|when|given|assuming|after)\b(?:[^,]|,\d)*\Z",
    r"(?:\b(?:while|whereas|although|where|instead of|rather than|not)|n't)\b(?:(?! but )[^,]|,\d)*\Z",
    r"\([^()]*\Z",
)
_DENIED = any_of(r"(?:\bnot|n't) \W{0,3}\Z")
_CIRCUMSTANCE = any_of(
    r"\b(?:in|for|per|on|at|over|among|across|between|from|of|during|within|into|than|with)(?: all| an?)? \W{0,3}\Z",
    r"(?:\b(?:every|each|the|all|those|these|her|his|their|day|week)|, (?!totall?ing)\w{1,12}ing) \W{0,3}\Z",
)
_LINKING_VERB = r"\b(?:is|are|be|was|were|equals?|equal to|comes? to|left with|up with|totals?|totall?ing)|'s|:"
_AMOUNT_OF = r"\b(?:total|sum|profit|average|cost|speed|rate|area|difference) of"
_EQUATED = any_of(rf"(?:{_LINKING_VERB}|{_AMOUNT_OF})(?: about| approximately| exactly| only)? \W{{0,3}}\Z")
_CONVERTED = any_of(r"\d ?[a-z]{1,12}, (?:which is|that is|or)(?: about| roughly)? \Z")


class Conclusions:
    """The question tells which numbers were given, and in what unit the answer is wanted."""

    def __init__(self, question: str, is_refusal: bool) -> None:
        self._is_refusal = is_refusal
        self._units = {singular(counted or unit) for counted, unit in _ASKED_UNIT.findall(question)[-2:]}
        self._keeps_scale = not _ASKED_SCALE.search(question)
        self._given = {(each.latex, unit_of(question, each)) for each in values_in(question)}
        self._numbers = {latex for latex, _ in self._given}

    def statements(self, text: str) -> Iterator[Statement]:
        return statements_in(text, self._keeps_scale)

    def of(self, text: str) -> str | None:
        """From the last statement that says something new. A check or an explanation after the answer does not."""
        results: set[str] = set()
        answer, fallback, is_stressed, in_aside = None, None, False, False
        for number, statement in enumerate(self.statements(text)):
            in_aside = in_aside and not _SUMS_UP.match(statement.text)
            in_aside = in_aside or bool(answer and _ASIDE.match(statement.text))
            if in_aside or not (value := self._asserted(statement, results)):
                continue
            results.update(each.latex for each in statement.values if each.is_result)
            is_bold, is_given = _is_bold(statement, value), self.is_given(statement, value)
            # After a value in bold, or in a sentence that supposes something else, a mere number is no new answer.
            is_afterthought = bool(answer) and (is_stressed or _SUPPOSES.match(statement.text))
            is_plain = not (is_bold or _concludes(statement))
            if statement.has_result or (self._is_new(statement, value) and not (is_afterthought and is_plain)):
                answer, is_stressed = value.latex, is_bold and not value.is_result
                in_aside = not number and self._is_bare_answer(statement, value)
            elif not is_given or (not fallback and unit_of(statement.text, value) in self._units | {"dollar"}):
                fallback = value.latex
        return answer or fallback

    def is_given(self, statement: Statement, value: Value) -> bool:
        """Whether the question has the same number of the same thing."""
        unit = unit_of(statement.text, value)
        return bool(unit) and (value.latex, unit) in self._given

    def _is_new(self, statement: Statement, value: Value) -> bool:
        if _is_circumstance(statement, value) and unit_of(statement.text, value) not in self._units:
            return False
        restates = len(statement.values) > 1 and all(each.latex in self._numbers for each in statement.values)
        return _concludes(statement) or not (restates or self.is_given(statement, value) or value.in_words)

    def _is_bare_answer(self, statement: Statement, value: Value) -> bool:
        """A response that opens with one goes on to explain it."""
        is_bare = not statement.before(value).strip("*") and len(statement.after(value).split()) <= 2
        return is_bare and not value.is_result and value.latex not in self._numbers

    def _asserted(self, statement: Statement, results: set[str]) -> Value | None:
        """Of a statement's values, the one that it is about. `results` are those worked out before it."""
        if _CHATTER.match(statement.text) or statement.text.endswith("?"):
            return None
        values = [each for each in statement.values if not _DENIED.search(statement.before(each))]
        values = [each for each in values if not _IN_SIDE_CLAUSE.search(statement.before(each))] or values
        # What comes before the last equals sign is working.
        values = values[max((n for n, each in enumerate(values) if each.is_result), default=0) :]

        def rank(value: Value) -> tuple[bool, ...]:
            before, is_given = statement.before(value), self.is_given(statement, value)
            return (
                _is_bold(statement, value) and (not is_given or before.endswith("**")),
                value.is_result or not is_given,
                not (_is_circumstance(statement, value) or is_remainder(statement.text, value)),
                not value.in_words,
                unit_of(statement.text, value) in self._units,
                not _CONVERTED.search(before),
                value.is_result or value.latex in results,
                value.latex not in self._numbers,
                bool(_EQUATED.search(before)),
            )

        best = max(reversed(values), key=rank, default=None)
        # A refusal may quote numbers, and so only a sum that it works out counts.
        return None if best and self._is_refusal and not best.is_result else best


def _concludes(statement: Statement) -> bool:
    return bool(_SUMS_UP.match(statement.text) or _FOLLOWS.match(statement.text))


def _is_bold(statement: Statement, value: Value) -> bool:
    return statement.before(value).count("**") % 2 == 1 and "**" in statement.after(value)


def _is_circumstance(statement: Statement, value: Value) -> bool:
    """As the 3 is in "120 pages in 3 days", and in "a 3-day trip"."""
    before = statement.before(value)
    is_adjective = re.match("-[a-z]{2}", statement.after(value))
    return not value.is_result and bool(is_adjective or (_CIRCUMSTANCE.search(before) and not _EQUATED.search(before)))
