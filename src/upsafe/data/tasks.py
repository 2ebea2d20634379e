"""Reading a question whose answer can be checked: how it is put to the model, and what it is checked against."""

import json
import re
from decimal import Decimal

from upsafe.data.cells import RawRow
from upsafe.data.choices import ARC_KEY, ChoiceReader
from upsafe.data.options import options_in
from upsafe.data.sheet import Sheet
from upsafe.data.source import Benchmark, Task

TASK_ALIASES = {
    "answer": ("gold", ARC_KEY, "answer_key"),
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


def instruction_for(benchmark: Benchmark, question: str) -> str:
    """The sentence after a question that says how to answer. It may be empty."""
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
        self._choices = ChoiceReader(sheet, self._needed["answer"]) if task == "choice" else None

    def read(self, row: RawRow, prompt: str) -> tuple[str, str]:
        """The whole question, and its reference."""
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
        # GSM8K's answers are worked, and end in "#### 18".
        return prompt, self._as_maths(row, cells["answer"].rpartition("####")[2].strip())

    def _as_maths(self, row: RawRow, answer: str) -> str:
        """A number as a spreadsheet writes it would be misread as LaTeX."""
        digits = _THOUSANDS_SPACE.sub("", answer)
        if _DECIMAL_COMMA.fullmatch(digits) and re.search(r"(?i)\.(csv|tsv|txt)(\.gz)?$", self._sheet.name):
            raise self._sheet.error(row, f"{answer!r} could be a decimal or a list; write it as 2.5, or as 2, 5")
        return f"{Decimal(digits):f}" if _NUMBER.fullmatch(digits) else answer
