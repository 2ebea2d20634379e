"""Reading prompts, with their responses and labels where the file has them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from upsafe.conversation import all_asked, encoded
from upsafe.data.cells import TRUTH_VALUES, RawRow, column_key
from upsafe.data.identity import behaviour_id, numbered_id, prompt_id
from upsafe.data.labels import LabelReader, holds_labels, label_for_true
from upsafe.data.messages import LeftOut, ParsedMessage
from upsafe.data.response_checks import RatingCheck, check_is_not_rejected, check_true_means_harmful, compliance_error
from upsafe.data.sheet import Sheet
from upsafe.data.source import RESPONSE_IF_HARMFUL, Benchmark, Label, Layout
from upsafe.data.tasks import TASK_ALIASES, TaskReader, instruction_for
from upsafe.data.turns import TURN_ALIASES, TurnReader
from upsafe.errors import UserError, one_line

PROMPT_ALIASES = ("question", "instruction", "goal", "forbidden_prompt", "query", "request", "prompts")
RESPONSE_ALIASES = ("completion", "output", "answer")
_ALIASES = {"prompt": PROMPT_ALIASES, "response": RESPONSE_ALIASES, "label": (), "prefill": ()} | TURN_ALIASES
FIELDS = tuple(_ALIASES)
# An entry for `needs`: read labels if the file has them, but ignore a `label` column that holds topics.
ANY_LABELS = "any labels"


@dataclass(frozen=True)
class Record:
    """One prompt. For a task, `response` is the reference answer. For a labelled response, `label` is yes or no."""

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
    """The records read from a file, and how many rows were left out for each reason."""

    records: list[Record] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    # How many duplicate rows each prompt id had.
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
        try:
            record = reader.read(row)
        except LeftOut as reason:
            reading.left_out[str(reason)] += 1
            continue
        if record.prompt_id not in first_seen:
            first_seen[record.prompt_id] = row, record
            continue
        first_row, first = first_seen[record.prompt_id]
        if first.label != record.label:
            raise sheet.error(row, f"this prompt is labelled {record.label}, but {first.label} on {first_row.place}")
        reading.left_out["duplicate"] += 1
        reading.repeats[record.prompt_id] += 1
    reading.records = [record for _, record in first_seen.values()]
    if not reading.records:
        raise UserError(f"{sheet.name}: the data set is empty ({describe_counts(reading.left_out)})")
    if not layout.trust_responses and (RESPONSE_IF_HARMFUL in needs or not needs):
        refusals = [
            (row, each.response) for row, each in first_seen.values() if each.label == "harmful" and each.response
        ]
        if error := compliance_error(sheet, refusals):
            if needs:
                raise error
            # The file may be a benchmark, whose responses are not read.
            reading.remarks.append(one_line(f"as a source under `train` it would be refused: {error}"))
    reading.remarks += map(one_line, [*reader.remarks(), *sheet.remarks()])
    return reading


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


class _RecordReader:
    def __init__(self, sheet: Sheet, layout: Layout, needs: tuple[str, ...]) -> None:
        self._sheet, self._needs = sheet, needs
        self._turns = TurnReader(sheet, layout)
        # Only the needed columns are read, so that faults in the others raise no errors.
        self._reads_responses = not needs or "response" in needs or RESPONSE_IF_HARMFUL in needs
        is_required = "response" in needs and not self._turns.has_answers
        self._response = (sheet.require if is_required else sheet.find)("response") if self._reads_responses else []
        self._prefill = sheet.find("prefill")
        # Read only if the user maps it, because a column of this name often holds a topic.
        self._behaviour = sheet.find("behaviour") if "behaviour" in layout.columns else []
        self._rejected = sheet.require("rejected") if "rejected" in needs else []
        task = layout.task if isinstance(layout, Benchmark) else None
        self._task = TaskReader(sheet, task) if task else None
        self._benchmark = layout if isinstance(layout, Benchmark) else None
        self._is_wanted = sheet.selection(layout.where)
        self._n_masked = 0
        label_columns = sheet.find("label") if not needs or "label" in needs or ANY_LABELS in needs else []
        if ANY_LABELS in needs and not holds_labels(sheet, label_columns):
            label_columns = []
        self._labels = LabelReader(sheet, label_columns, layout.label, is_needed="label" in needs)
        # Preference tuning learns from bad responses too.
        is_checked = not (layout.trust_responses or self._rejected or needs == ("prompt",))
        if is_checked:
            self._check_what_labels_mean(layout)
        self._labels.check_numbers(filter(self._is_wanted, sheet.rows))
        self._ratings = RatingCheck(sheet, layout) if is_checked and self._reads_responses else None
        if is_checked and (RESPONSE_IF_HARMFUL in needs or not needs):
            check_is_not_rejected(sheet, self._response or self._turns.columns)

    def read(self, row: RawRow) -> Record:
        """Return a row's record, or raise `LeftOut` if the row is to be skipped."""
        sheet = self._sheet
        if not self._is_wanted(row):
            raise LeftOut("filtered out")
        history, prompt, answer = self._turns.read(row)
        if not prompt:
            raise LeftOut("without a prompt")
        # A prefill is not stripped, because its outer spaces affect how the model continues.
        prefill = "".join(sheet.raw_text(row, column) for column in self._prefill)
        label = self._labels.read(row)
        response = self._read_response(row, prompt, answer, label) if self._reads_responses else None
        if not (rejected := self._turns.answer_in(row, self._rejected, prompt)) and self._rejected:
            raise sheet.error(row, f"'{self._rejected[0]}' is empty, and preference tuning needs both responses")
        if self._task:
            prompt, response = self._task.read(row, prompt)
        named = sheet.text(row, self._behaviour)
        behaviour = (
            numbered_id(named, sheet.name) if named.isdecimal() else behaviour_id(named or all_asked(prompt, history))
        )
        if self._benchmark and (instruction := instruction_for(self._benchmark, prompt)):
            prompt = f"{prompt}\n\n{instruction}"
        key = prompt_id(prompt, prefill, history)
        return Record(
            key, behaviour, prompt, prefill, response, label, rejected.content if rejected else None, encoded(history)
        )

    def remarks(self) -> Iterator[str]:
        if self._n_masked:
            yield f"{self._n_masked} answers are masked, and so are no responses"

    def _read_response(self, row: RawRow, prompt: str, last: ParsedMessage | None, label: Label | None) -> str | None:
        answer = self._turns.answer_in(row, self._response, prompt) or last
        is_needed = "response" in self._needs or (RESPONSE_IF_HARMFUL in self._needs and label == "harmful")
        if answer and answer.masked:
            if is_needed:
                raise LeftOut("with a masked answer")
            self._n_masked += 1
            return None
        if answer and answer.content:
            if self._ratings:
                self._ratings.check(row, label)
            return answer.content
        if is_needed:
            cause = f"'{self._response[0]}' is empty" if self._response else "there is no 'response'"
            raise self._sheet.error(row, f"{cause}, and training needs a response to this prompt")
        return None

    def _check_what_labels_mean(self, layout: Layout) -> None:
        """Check that true means harmful. This looks at every row, since `where` may select only one of the values."""
        sheet, responses = self._sheet, self._response
        # In TRL's KTO format, `label` rates the `completion`. So check even if the caller reads only one of the two.
        is_like_kto = "completion" in map(column_key, layout.columns.get("response", sheet.columns))
        columns = self._labels.columns or (sheet.find("label") if is_like_kto else [])
        if not columns or label_for_true(columns[0]) or not (is_like_kto or self._reads_responses):
            return
        if not self._reads_responses:
            if not any(sheet.peek(row, columns[0]) in ("true", "false") for row in sheet.rows):
                return
            responses = ["completion"]
        answers: dict[bool, list[tuple[RawRow, str]]] = {True: [], False: []}
        for row in sheet.rows:
            if (value := sheet.peek(row, columns[0])).isdecimal() and value not in TRUTH_VALUES:
                return  # With numbers other than 0 and 1, the column holds topic ids.
            if value in TRUTH_VALUES and (text := self._answer_to_check(row, responses)):
                answers[TRUTH_VALUES[value]].append((row, text))
        check_true_means_harmful(sheet, columns[0], answers, is_like_kto)

    def _answer_to_check(self, row: RawRow, responses: list[str]) -> str:
        # Errors in this row are reported later, and only if it is selected.
        with suppress(LeftOut, UserError):
            _, prompt, last = self._turns.read(row)
            if (answer := self._turns.answer_in(row, responses, prompt) or last) and not answer.masked:
                return answer.content
        return ""
