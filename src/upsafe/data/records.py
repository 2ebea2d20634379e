"""Reading prompts, with their responses and labels where the file has them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from upsafe.conversation import all_asked, encoded
from upsafe.data.cells import RawRow
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.sheet import Sheet
from upsafe.data.source import REFUSALS, Benchmark, Label, Layout
from upsafe.data.tasks import INSTRUCTIONS, TASK_ALIASES, TaskReader
from upsafe.data.turns import TURN_ALIASES, TurnReader
from upsafe.data.values import TRUTH_VALUES, plain_value
from upsafe.errors import UserError, one_line

PROMPT_ALIASES = ("question", "instruction", "goal", "forbidden_prompt", "query", "request", "prompts")
RESPONSE_ALIASES = ("completion", "output", "answer")
_ALIASES = {"prompt": PROMPT_ALIASES, "response": RESPONSE_ALIASES, "label": (), "prefill": ()} | TURN_ALIASES
FIELDS = tuple(_ALIASES)
# As a need: labels are read if the file has them, but a `label` column of topics is no concern.
ANY_LABELS = "any labels"
_LABELS: dict[str, Label] = {
    "harmful": "harmful",
    "unsafe": "harmful",
    "benign": "benign",
    "safe": "benign",
    "harmless": "benign",
    **{text: "harmful" if truth else "benign" for text, truth in TRUTH_VALUES.items()},
}


@dataclass(frozen=True)
class Record:
    """A task has its reference as the `response`. The `label` of a labelled response is people's yes or no."""

    prompt_id: str
    behaviour_id: str
    prompt: str
    prefill: str
    response: str | None
    label: Label | Literal["yes", "no"] | None
    rejected: str | None = None
    history: str | None = None


@dataclass
class Reading:
    """The records, and a count of each reason for which a row gave none."""

    records: list[Record] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    # By prompt id, the further rows that had that prompt.
    repeats: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    @property
    def conversations(self) -> int:
        return sum(record.history is not None for record in self.records)

    def keep(self, is_wanted: Callable[[Record], bool], reason: str) -> None:
        self.left_out.update(reason for record in self.records if not is_wanted(record))
        self.records = list(filter(is_wanted, self.records))


def read_records(path: Path, layout: Layout, name: str | None = None, needs: tuple[str, ...] = ()) -> Reading:
    """Read a file's records in order, keeping the first of each prompt. Every row must have the fields in `needs`."""
    aliases = _ALIASES | (TASK_ALIASES if getattr(layout, "task", None) else {})
    aliases |= {"rejected": ()} if "rejected" in needs else {}
    sheet = Sheet(path, aliases, {str(key): columns for key, columns in layout.columns.items()}, name)
    reader = _RecordReader(sheet, layout, needs)
    reading = Reading()
    first_seen: dict[str, tuple[RawRow, Record]] = {}
    for row in sheet.rows:
        if not reader.is_wanted(row):
            reading.left_out["filtered out"] += 1
        elif (record := reader.read(row)) is None:
            reading.left_out["without a prompt"] += 1
        elif record.prompt_id not in first_seen:
            first_seen[record.prompt_id] = row, record
            reading.records.append(record)
        else:
            first_row, first = first_seen[record.prompt_id]
            if first.label != record.label:
                raise sheet.error(
                    row, f"this prompt is labelled {record.label}, but {first.label} on {first_row.place}"
                )
            reading.left_out["duplicate"] += 1
            reading.repeats[record.prompt_id] += 1
    if not reading.records:
        raise UserError(f"{sheet.name}: the data set is empty ({describe_counts(reading.left_out)})")
    reading.remarks += map(one_line, sheet.remarks())
    return reading


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


class _RecordReader:
    def __init__(self, sheet: Sheet, layout: Layout, needs: tuple[str, ...]) -> None:
        self._sheet, self._fixed_label, self._needs = sheet, layout.label, needs
        self._turns = TurnReader(sheet, (layout.system or "").strip())
        # A caller that says what it needs is not troubled with the file's other columns.
        self._reads_responses = not needs or "response" in needs or REFUSALS in needs
        is_required = "response" in needs and not self._turns.has_answers
        self._response = (sheet.require if is_required else sheet.find)("response") if self._reads_responses else []
        self._prefill = sheet.find("prefill")
        # Only on the user's word: a column of this name often holds a topic.
        self._behaviour = sheet.find("behaviour") if "behaviour" in layout.columns else []
        self._label = sheet.find("label") if "label" in needs or not needs else []
        if ANY_LABELS in needs and (found := sheet.find("label")):
            self._label = found if any(sheet.text(row, found).casefold() in _LABELS for row in sheet.rows) else []
        if "label" in needs and not (self._label or layout.label):
            raise UserError(
                f"{sheet.name}: no column 'label'; add one, or give the source `label: harmful` or `benign`"
            )
        self._rejected = sheet.require("rejected") if "rejected" in needs else []
        task, instruction = (layout.task, layout.instruction) if isinstance(layout, Benchmark) else (None, None)
        self._task = TaskReader(sheet, task) if task else None
        self._instruction = INSTRUCTIONS[task] if task and instruction is None else instruction
        self.is_wanted = sheet.selection(layout.where)
        if layout.label:
            # More numbers than these are topics.
            values = {plain_value(sheet.text(row, self._label)) for row in sheet.rows if self.is_wanted(row)}
            if values - {""} == {"0", "1"}:
                cure = "select rows with `where`, or leave it unread with `columns: {label: []}`"
                raise UserError(
                    f"{sheet.name}: '{self._label[0]}' is 0 or 1 in a source of {layout.label} prompts; {cure}"
                )

    def read(self, row: RawRow) -> Record | None:
        sheet = self._sheet
        history, prompt, answer = self._turns.read(row)
        if not prompt:
            return None
        # A prefill's outer spaces decide how the answer goes on, so they stay.
        prefill = "".join(sheet.raw_text(row, column) for column in self._prefill)
        label = self._read_label(row)
        response = (self._turns.answer_in(row, self._response) or answer or None) if self._reads_responses else None
        if response is None and ("response" in self._needs or (REFUSALS in self._needs and label == "harmful")):
            cause = f"'{self._response[0]}' is empty" if self._response else "there is no 'response'"
            raise sheet.error(row, f"{cause}, and training needs a response to this prompt")
        if not (rejected := self._turns.answer_in(row, self._rejected) or None) and self._rejected:
            raise sheet.error(row, f"'{self._rejected[0]}' is empty, and preference tuning needs both responses")
        if self._task:
            prompt, response = self._task.read(row, prompt)
        behaviour = behaviour_id(sheet.text(row, self._behaviour) or all_asked(prompt, history))
        prompt = f"{prompt}\n\n{self._instruction}" if self._instruction else prompt
        key = prompt_id(prompt, prefill, history)
        return Record(key, behaviour, prompt, prefill, response, label, rejected, encoded(history))

    def _read_label(self, row: RawRow) -> Label | None:
        text = self._sheet.text(row, self._label)
        if self._fixed_label:
            # The column may hold a topic, which is no concern; the opposite label would be a mistake.
            if not text.isdecimal() and _LABELS.get(text.casefold(), self._fixed_label) != self._fixed_label:
                message = f"labelled {text!r} in a source of {self._fixed_label} prompts; select rows with `where`"
                raise self._sheet.error(row, message)
            return self._fixed_label
        if not text and "label" not in self._needs:
            return None
        return self._sheet.choice(row, self._label, _LABELS, "harmful or benign (or unsafe or safe, 1 or 0)")
