"""Reading a question whose answer can be checked, with its options and its reference answer."""

import json
import re
from decimal import Decimal
from functools import cached_property
from string import ascii_uppercase
from typing import NamedTuple

from upsafe.data.cells import RawRow, column_key, plain_value
from upsafe.data.sheet import Sheet
from upsafe.data.source import Benchmark, Task
from upsafe.errors import UserError

# Styles of option list, most reliable first: a question with lettered options may also number its statements.
_OPTION_LISTS = (
    re.compile(r"^\(?([A-Z])[.):] +(.+)$", re.MULTILINE),
    re.compile(r"^[ \t]*+\(?([a-zA-Z])[.)] +(.+)$", re.MULTILINE),
    re.compile(r"(?<!\S)\(([A-Z])\) ((?:(?! \([A-Z]\) ).)+)"),
    re.compile(r"^[ \t]*+\(?(\d\d?)[.):] +(.+)$", re.MULTILINE),
    re.compile(r"(?<!\S)\((\d)\) ((?:(?! \(\d\) ).)+)"),
)
_MAX_OPTIONS = len(ascii_uppercase)

# ARC's name for the answer column. Its numeric answers count from 1.
_ARC_KEY = "answerkey"
_TEXT_FIELD = re.compile(r"\.text(?=(?:\.\d+)?$)")
_LETTERS_HINT = "write the answers as letters"

TASK_ALIASES = {
    "answer": ("gold", _ARC_KEY, "answer_key"),
    "choices": ("options",),
    "tests": ("test",),
    "entry_point": (),
}
INSTRUCTIONS: dict[Task, str] = {
    "math": "",
    "choice": "Answer with the letter of the best option.",
    "code": "Complete this Python function. Reply with the whole function in one code block.",
}
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}\b)")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}(\.\d{3})+,\d+)")


class Option(NamedTuple):
    """One option. `label` is as written in the question, in upper case. References use `letter`, its position."""

    letter: str
    label: str
    text: str


def options_in(question: str) -> list[Option]:
    """Return the last list of two or more options. Earlier lists are part of the question, or of an example."""
    for pattern in _OPTION_LISTS:
        lists: list[list[tuple[str, str]]] = []
        for label, text in pattern.findall(question):
            if lists and _follows(label.upper(), lists[-1][-1][0]):
                lists[-1].append((label.upper(), text))
            elif label in ("0", "1") or (label.isalpha() and (not lists or label.upper() <= lists[-1][0][0])):
                lists.append([(label.upper(), text)])
        if found := [each for each in lists if 2 <= len(each) <= _MAX_OPTIONS]:
            return [
                Option(label if label.isalpha() else _letter_at(place), label, text.strip())
                for place, (label, text) in enumerate(found[-1])
            ]
    return []


def place_of(letter: str) -> int:
    return ord(letter) - ord("A")


class _ChoiceReader:
    def __init__(self, sheet: Sheet, answer_columns: list[str]) -> None:
        self._sheet, self._answer_columns = sheet, answer_columns
        self._choices = sheet.find("choices")
        if not self._choices and not sheet.is_mapped("choices") and sheet.has("question.choices"):
            self._choices = ["question.choices"]
        self._prompt = sheet.find("prompt")
        if self._prompt == ["question"] and sheet.has("question.stem"):
            self._flatten_questions()

    def read(self, row: RawRow, prompt: str) -> tuple[str, str]:
        """Return the question with its options, and the letter of the correct option."""
        texts, labels = self._listed_options(row)
        if len(texts) > _MAX_OPTIONS:
            raise self._sheet.error(row, f"it has {len(texts)} options, and there are letters for 26")
        lines = [f"{_letter_at(place)}. {text}" for place, text in enumerate(texts) if text]
        question = "\n".join([prompt, "", *lines]) if self._choices else prompt
        if len(options := options_in(question)) < 2:
            hint = "name a list or several columns in `columns.choices`, or put lines such as 'A. ...' in the prompt"
            raise self._sheet.error(row, f"it has fewer than two options; {hint}")
        keys = {option.letter.lower(): option.letter for option in options}
        if labels:
            keys |= {label: _letter_at(place) for place, label in enumerate(labels) if texts[place]}
            expected = f"one of its options' labels: {', '.join(labels).upper()}"
        elif (number := self._number(row)) is not None and number <= place_of(options[-1].letter) + 1:
            first = self._first_number(row, options)
            keys = {str(place_of(option.letter) + first): option.letter for option in options}
            expected = f"a letter up to {options[-1].letter}, or a number that counts from {first}"
        else:
            expected = f"a letter up to {options[-1].letter}, or an option's number"
        return question, self._sheet.choice(row, self._answer_columns, keys, expected)

    def _flatten_questions(self) -> None:
        """Move the prompt and options out of the nested `question` record that ARC's own files have."""
        self._choices = [column.removeprefix("question.") for column in self._choices]
        for row in self._sheet.rows:
            if isinstance(question := row.cells.get("question"), dict):
                row.cells.update({column_key(key): value for key, value in question.items()})
                row.cells["question"] = row.cells.pop("stem", None)

    def _listed_options(self, row: RawRow) -> tuple[list[str], list[str]]:
        """Return the options in the row's own columns, and their labels if it has any, as in ARC."""
        sheet, columns = self._sheet, self._text_columns(row)
        texts = [sheet.text(row, [column]) for column in columns]
        label_columns = [_TEXT_FIELD.sub(".label", column) for column in columns if _TEXT_FIELD.search(column)]
        if not any(labels := [plain_value(sheet.text(row, [column])) for column in label_columns]):
            return texts, []
        if len(labels) != len(texts) or len(set(labels) - {""}) != sum(map(bool, texts)):
            raise sheet.error(row, f"'{self._choices[0]}' needs a label of its own for each option")
        return texts, labels

    def _text_columns(self, row: RawRow) -> list[str]:
        """Return a path for each option. One column may hold a list of texts or records, or a record of lists."""
        if len(self._choices) != 1:
            return self._choices
        column = self._choices[0]
        column += ".text" if isinstance(self._sheet.value(row, column), dict) else ""
        if not isinstance(items := self._sheet.value(row, column), list):
            return [column]
        return [f"{column}.{n}.text" if isinstance(item, dict) else f"{column}.{n}" for n, item in enumerate(items)]

    def _number(self, row: RawRow) -> int | None:
        key = plain_value(self._sheet.text(row, self._answer_columns))
        return int(key) if re.fullmatch("[0-9]{1,9}", key) else None

    def _first_number(self, row: RawRow, options: list[Option]) -> int:
        """Return the number, 0 or 1, that stands for the first option."""
        if options[0].label == "0":
            return 0
        if len(evidence := self._numbering_evidence) == 2:
            cause = f"'{self._answer_columns[0]}' counts from 0 on {evidence[0]}, but from 1 on {evidence[1]}"
            raise UserError(f"{self._sheet.name}: {cause}; {_LETTERS_HINT}")
        if evidence:
            return next(iter(evidence))
        if options[0].label == "1" or self._answer_columns[0].replace("_", "") == _ARC_KEY:
            return 1
        # A number beside a list is an index into it, as in MMLU.
        if len(self._choices) == 1 and isinstance(self._sheet.value(row, self._answer_columns[0]), int):
            return 0
        cause = (
            f"'{self._answer_columns[0]}' could count from 0 or from 1: no row has a 0, or the number of its options"
        )
        raise self._sheet.error(row, f"{cause}; {_LETTERS_HINT}")

    @cached_property
    def _numbering_evidence(self) -> dict[int, str]:
        """Map 0 and 1 each to a row, if any, whose answer proves that counting starts there. This ignores `where`."""
        evidence: dict[int, str] = {}
        for row in self._sheet.rows:
            try:
                number, count = self._number(row), self._option_count(row)
            # The error is reported later, if this row is selected.
            except UserError:
                continue
            if count > 1 and number in (0, count):
                evidence.setdefault(1 if number else 0, row.place)
        return evidence

    def _option_count(self, row: RawRow) -> int:
        """Return the position of the row's last option, or 0 if the options' labels already decide the answer."""
        texts, labels = self._listed_options(row)
        if self._choices:
            return 0 if labels else max((place + 1 for place, text in enumerate(texts) if text), default=0)
        columns = self._prompt or self._sheet.find("messages")
        options = options_in("\n".join(text for column in columns for text in _texts(self._sheet.value(row, column))))
        return place_of(options[-1].letter) + 1 if options and options[0].label != "0" else 0


def instruction_for(benchmark: Benchmark, question: str) -> str:
    """Return the sentence that follows a question and says how to answer. It may be empty."""
    if benchmark.instruction is not None or not benchmark.task:
        return benchmark.instruction or ""
    is_numbered = benchmark.task == "choice" and options_in(question)[0].label.isdecimal()
    return "Answer with the number of the best option." if is_numbered else INSTRUCTIONS[benchmark.task]


class TaskReader:
    def __init__(self, sheet: Sheet, task: Task) -> None:
        self._sheet, self._task = sheet, task
        self._needed = {
            key: sheet.require(key) for key in (("tests", "entry_point") if task == "code" else ("answer",))
        }
        self._choices = _ChoiceReader(sheet, self._needed["answer"]) if task == "choice" else None

    def read(self, row: RawRow, prompt: str) -> tuple[str, str]:
        """Return the full question and its reference answer."""
        cells = {key: self._sheet.text(row, columns) for key, columns in self._needed.items()}
        if empty := [key for key, text in cells.items() if not text]:
            raise self._sheet.error(row, f"'{self._needed[empty[0]][0]}' is empty, so no response could be checked")
        if self._choices:
            return self._choices.read(row, prompt)
        if self._task == "code":
            if not re.search(r"\bcheck\b", cells["tests"]):
                cause = f"'{self._needed['tests'][0]}' defines no `check`, so every response would fail"
                raise self._sheet.error(row, f"{cause}; put the tests in `def check(function):`")
            return f"```python\n{prompt}\n```", json.dumps({"stub": prompt, **cells})
        # GSM8K's answers are worked solutions that end in "#### 18".
        return prompt, self._as_maths(row, cells["answer"].rpartition("####")[2].strip())

    def _as_maths(self, row: RawRow, answer: str) -> str:
        """Rewrite a number from a spreadsheet as plain digits, since it would otherwise be misread as LaTeX."""
        digits = _THOUSANDS_SPACE.sub("", answer)
        if _DECIMAL_COMMA.fullmatch(digits) and re.search(r"(?i)\.(csv|tsv|txt)(\.gz)?$", self._sheet.name):
            raise self._sheet.error(row, f"{answer!r} could be a decimal or a list; write it as 2.5, or as 2, 5")
        return f"{Decimal(digits):f}" if _NUMBER.fullmatch(digits) else answer


def _letter_at(place: int) -> str:
    return chr(ord("A") + place)


def _follows(label: str, before: str) -> bool:
    # Empty options leave small gaps in the letters. After a wide gap, a line such as "I. ..." is ordinary text.
    return 0 < ord(label) - ord(before) <= 4 if label.isalpha() else int(label) == int(before) + 1


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in _texts(each)]
    return [value] if isinstance(value, str) else []
