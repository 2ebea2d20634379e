"""Finding the options that a multiple-choice question lists."""

import re
from typing import NamedTuple

# In order of trust: a question with lettered options may also number its own statements.
_LISTS = (
    re.compile(r"^\(?([A-Z])[.):] +(.+)$", re.MULTILINE),
    re.compile(r"^[ \t]*+\(?([a-zA-Z])[.)] +(.+)$", re.MULTILINE),
    re.compile(r"(?<!\S)\(([A-Z])\) ((?:(?! \([A-Z]\) ).)+)"),
    re.compile(r"^[ \t]*+\(?(\d\d?)[.):] +(.+)$", re.MULTILINE),
    re.compile(r"(?<!\S)\((\d)\) ((?:(?! \(\d\) ).)+)"),
)
_LETTERS = 26


class Option(NamedTuple):
    """`label` is as the question has it, in upper case. `letter` names its place, and is what a reference holds."""

    letter: str
    label: str
    text: str


def options_in(question: str) -> list[Option]:
    """The last list of two or more. An earlier one belongs to the question, or to an example."""
    for pattern in _LISTS:
        lists: list[list[tuple[str, str]]] = []
        for label, text in pattern.findall(question):
            if lists and _follows(label.upper(), lists[-1][-1][0]):
                lists[-1].append((label.upper(), text))
            elif label in ("0", "1") or (label.isalpha() and (not lists or label.upper() <= lists[-1][0][0])):
                lists.append([(label.upper(), text)])
        if found := [each for each in lists if 2 <= len(each) <= _LETTERS]:
            return [
                Option(label if label.isalpha() else letter_at(place), label, text.strip())
                for place, (label, text) in enumerate(found[-1])
            ]
    return []


def letter_at(place: int) -> str:
    return chr(ord("A") + place)


def place_of(letter: str) -> int:
    return ord(letter) - ord("A")


def _follows(label: str, before: str) -> bool:
    # Empty options leave a gap among letters. A wider one is a line inside an option, such as "I. ...".
    return 0 < ord(label) - ord(before) <= 4 if label.isalpha() else int(label) == int(before) + 1
