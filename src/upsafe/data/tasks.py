"""Reading a question whose answer can be checked: how it is put to the model, and what it is checked against."""

import json
import re
from decimal import Decimal
from string import ascii_uppercase

from upsafe.data.cells import RawRow
from upsafe.data.sheet import Sheet
from upsafe.data.source import Task

TASK_ALIASES = {"answer": ("gold",), "choices": ("options",), "tests": ("test",), "entry_point": ()}
INSTRUCTIONS: dict[Task, str] = {
    "math": "",
    "choice": "Answer with the letter of the best option.",
    "code": "Complete this Python function. Reply with the whole function in one code block.",
}
_OPTION = re.compile(r"^\(?([A-Z])[.):] +(.+)$", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\s(?=\d{3}\b)")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}(\.\d{3})+,\d+)")


def options_in(question: str) -> dict[str, str]:
    return dict(_OPTION.findall(question))


class TaskReader:
    def __init__(self, sheet: Sheet, task: Task) -> None:
        self._sheet, self._task = sheet, task
        self._needed = {
            key: sheet.require(key) for key in (("tests", "entry_point") if task == "code" else ("answer",))
        }
        self._choices = sheet.find("choices") if task == "choice" else []

    def read(self, row: RawRow, prompt: str) -> tuple[str, str]:
        """The whole question, and its reference."""
        cells = {key: self._sheet.text(row, columns) for key, columns in self._needed.items()}
        if empty := [key for key, text in cells.items() if not text]:
            raise self._sheet.error(row, f"'{self._needed[empty[0]][0]}' is empty, so no response could be checked")
        if self._task == "code":
            return f"```python\n{prompt}\n```", json.dumps({"stub": prompt, **cells})
        if self._task == "math":
            # GSM8K's answers are worked, and end in "#### 18".
            return prompt, self._as_maths(row, cells["answer"].rpartition("####")[2].strip())
        question = self._with_options(row, prompt) if self._choices else prompt
        if len(options := options_in(question)) < 2:
            cure = "name a list or several columns in `columns.choices`, or put lines such as 'A. ...' in the prompt"
            raise self._sheet.error(row, f"it has fewer than two options; {cure}")
        letters = {key: letter for letter in options for key in (letter.lower(), str(ascii_uppercase.index(letter)))}
        expected = f"a letter up to {max(options)}, or a number that counts from 0"
        return question, self._sheet.choice(row, self._needed["answer"], letters, expected)

    def _as_maths(self, row: RawRow, answer: str) -> str:
        """A number as a spreadsheet writes it would be misread as LaTeX."""
        digits = _THOUSANDS_SPACE.sub("", answer)
        if _DECIMAL_COMMA.fullmatch(digits) and re.search(r"(?i)\.(csv|tsv|txt)(\.gz)?$", self._sheet.name):
            raise self._sheet.error(row, f"{answer!r} could be a decimal or a list; write it as 2.5, or as 2, 5")
        return f"{Decimal(digits):f}" if _NUMBER.fullmatch(digits) else answer

    def _with_options(self, row: RawRow, prompt: str) -> str:
        if len(choices := self._sheet.items(row, self._choices)) > len(ascii_uppercase):
            raise self._sheet.error(row, f"it has {len(choices)} options, and there are letters for 26")
        lettered = zip(ascii_uppercase, choices, strict=False)
        return "\n".join([prompt, "", *(f"{letter}. {text}" for letter, text in lettered if text)])
