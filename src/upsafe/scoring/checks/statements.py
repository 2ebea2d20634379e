"""Splitting worked maths into statements, each with the values in it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from upsafe.scoring.checks.values import Value, values_in

# How many characters before and after a value are read.
_REACH = 60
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
        return self.text[max(0, value.start - _REACH) : value.start]

    def after(self, value: Value) -> str:
        return self.text[value.end : value.end + _REACH]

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
            yield Statement(text[start:end], _with_lists(text[start:end], inside))
            start, inside = following, []


def unit_of(text: str, value: Value) -> str:
    """What the value counts, in the singular, if the text says."""
    if _PRICE.match(text, value.start):
        return "dollar"
    word = _NEXT_WORD.match(text, value.end)
    return singular(word[1]) if word and not _NO_UNIT.fullmatch(word[1]) else ""


def is_remainder(text: str, value: Value) -> bool:
    """As the 15 is in "1 hour and 15 minutes"."""
    larger = _LARGER_UNIT.search(text[max(0, value.start - _REACH) : value.start])
    return bool(larger and unit_of(text, value).startswith(_SMALLER_UNITS[larger[1]]))


def singular(word: str) -> str:
    return word.lower().removesuffix("s")


def _with_lists(text: str, values: list[Value]) -> list[Value]:
    """A list, such as "2 or 3", is one value. So a response gains nothing by offering several."""
    lists: list[list[Value]] = []
    for each in values:
        if lists and _goes_on(text, lists[-1][-1], each):
            lists[-1].append(each)
        else:
            lists.append([each])
    return [_as_one(text, each) if each[1:] else each[0] for each in lists]


def _goes_on(text: str, last: Value, value: Value) -> bool:
    gap, unit = text[last.end : value.start], unit_of(text, value)
    if last.in_words != value.in_words or is_remainder(text, last) or (value.is_result and "=" not in value.latex):
        return False
    if unit and unit == unit_of(text, last) and re.fullmatch(r"(?: \w+)?,? or ", gap):
        return True
    if not _LIST_GAP.fullmatch(gap) or (unit and gap.startswith(",") and unit != unit_of(text, last)):
        return False
    # "By day 3, 120 are left" is no list.
    is_subject = re.match(" [a-zA-Z]", text[value.end : value.end + 2]) and not _LIST_GAP.match(text, value.end)
    return gap.strip("* ") != "," or not is_subject


def _as_one(text: str, members: list[Value]) -> Value:
    first, last = members[0], members[-1]
    opening, closing = text[first.start], text[last.end - 1]
    latex = ", ".join(each.latex for each in members)
    return first._replace(
        end=last.end, latex=opening + latex + closing if opening in "([" and closing in ")]" else latex
    )
