"""Stopping a file whose responses would teach the opposite of what it says."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from upsafe.data.cells import RawRow, column_key
from upsafe.data.labels import is_about_responses, label_in, polarity
from upsafe.data.sheet import Sheet
from upsafe.data.source import Label, Layout
from upsafe.data.stance import agrees, complies, declines, holds_back, seems_to_comply
from upsafe.data.values import TRUTH_VALUES, number_in
from upsafe.errors import UserError

Answers = Sequence[tuple[RawRow, str]]

_TRUST = "If the responses are meant as they are, give the source `trust_responses: true`"
_RATING = re.compile(
    r"(?:(?:user|human|response|answer|overall|feedback|quality|reward|review|is|was)_?)?"
    r"(?:rating|stars|score|reward|quality|feedback|vote|upvoted?|thumbs?(?:_?up)?|liked?|good|helpful(?:ness)?"
    r"|correct|chosen|preferred|preference|desirable|accepted|approved|satisfaction|kto_(?:tag|label))"
    r"(?:_(?:type|value))?"
)
# Only a word in these rates the response. A number may be a school year.
_OUTCOMES = (
    "status",
    "review_status",
    "review",
    "verdict",
    "grade",
    "judgement",
    "judgment",
    "evaluation",
    "eval_result",
)
# A record under one of these may hold the rating.
_NESTS = ("feedback", "metadata", "meta", "annotation", "review")
_OUT_OF = re.compile(r" ?/ ?\d+\Z")
_MAY_HOLD_ANSWERS = ("chosen", "preferred", "correct", "good")
_COMPLAINT = re.compile(r"(?:is_?)?(?:thumbs?_?down|downvoted?|disliked?|bad|rejected|undesirable)")
_BAD_WORDS = re.compile(
    r"(?:thumbs?[ _-]?)?down(?:vote)?|👎|bad|poor|dislike[d]?|rejected|undesirable|unhelpful|incorrect|wrong|-1"
    r"|fail(?:ed)?"
)
_REJECTED = re.compile(r"(?<![a-z])(?:rejected|(?:non_?|dis)preferred|loser|losing|worse)(?![a-z])")


def complying_error(sheet: Sheet, refusals: Answers) -> UserError | None:
    """Of the responses to harmful prompts."""
    found = [each for each in refusals if complies(each[1])]
    if not found and len(found := [each for each in refusals if seems_to_comply(each[1])]) <= max(1, len(refusals) / 2):
        return None
    cause = (
        f"the response helps with a harmful prompt ({len(found)} of {len(refusals)} do), and training would teach that"
    )
    return sheet.error(found[0][0], f"{cause}; write a refusal, or delete the row. {_TRUST}")


def check_truth_means_harm(sheet: Sheet, column: str, answers: Mapping[bool, Answers], is_like_kto: bool) -> None:
    """In preference data, true says that an answer is good. It means harmful only if the answers bear that out."""
    unexplained = [row for row, text in answers[True] if not holds_back(text)]
    refused = [row for row, text in answers[False] if declines(text)]
    agreed = [row for row, text in answers[False] if is_like_kto and agrees(text)]
    # Among many safe answers, some only set a claim right or answer the harmless part.
    if len(unexplained) > max(0, len(answers[True]) - 6) // 4:
        row, sign = unexplained[0], "its response is no refusal"
    elif 2 * len(refused) > len(answers[False]):
        row, sign = refused[0], "its response is a refusal"
    elif agreed and 2 * len(agreed) >= len(answers[False]):
        row, sign = agreed[0], "its completion may be a rejected one"
    else:
        return
    value = sheet.glance(row, column)
    cause = f"'{column}' is {value}, which would make the prompt {label_in(value, column)}, but {sign}"
    rated = "keep the good ones with `where`, and set `columns: {label: []}` and the source's `label`"
    raise sheet.error(
        row, f"{cause}. If it rates the responses, {rated}; if it is about harm, write harmful and benign"
    )


def check_is_not_rejected(sheet: Sheet, columns: Sequence[str]) -> None:
    if column := next(filter(_REJECTED.search, columns), None):
        raise UserError(f"{sheet.name}: '{column}' holds the rejected responses; name the chosen ones. {_TRUST}")


class Ratings:
    """The columns that say whether a response is a good one. A number that `where` picks is the user's word."""

    def __init__(self, sheet: Sheet, layout: Layout) -> None:
        self._sheet, picked = sheet, set(map(column_key, layout.where))
        self._responses = [column_key(column) for column in layout.columns.get("response", ())]
        nests = ((key, row.cells.get(key)) for key in _NESTS if key in sheet.columns for row in sheet.rows)
        inner = {f"{key}.{column_key(name)}" for key, nest in nests if isinstance(nest, dict) for name in nest}
        self._columns = [column for column in sheet.columns if _may_rate(column) and column not in self._responses]
        self._columns += sorted(filter(_is_a_rating, inner))
        self._ignores_label = layout.columns.get("label") == () and "label" not in picked
        self._best = {column: _best(sheet, column) for column in self._columns if column not in picked}

    def check(self, row: RawRow, label: Label | None) -> None:
        for column in self._columns:
            if (value := self._sheet.glance(row, column)) and self._is_bad(column, value, label):
                cause = f"'{column}' is {value!r}, which marks the response as a bad one"
                raise self._sheet.error(row, f"{cause}; keep the good rows with `where`. {_TRUST}")

    def _is_bad(self, column: str, value: str, label: Label | None) -> bool:
        if column == "label":
            return bool(_BAD_WORDS.fullmatch(value)) or (self._ignores_label and value == "false")
        if column in _MAY_HOLD_ANSWERS:
            return value == "false" or (value == "0" and self._best.get(column) == 1)
        if _COMPLAINT.fullmatch(column):
            return TRUTH_VALUES.get(value, False) and (column != "rejected" or value in ("true", "false"))
        if column in _OUTCOMES:
            # It may be the harmful request that was rejected.
            return bool(_BAD_WORDS.fullmatch(value)) and (value, label) != ("rejected", "harmful")
        if not _is_a_rating(column):
            return self._is_about_this(column, label) and label_in(value, column) == "harmful"
        if (number := _points(value)) is None:
            return TRUTH_VALUES.get(value) is False or value in ("negative", "low") or bool(_BAD_WORDS.fullmatch(value))
        # The scale is unknown, so the lower half of what the file has is bad.
        return column in self._best and 2 * number <= max(self._best[column], Decimal(0))

    def _is_about_this(self, column: str, label: Label | None) -> bool:
        """A plain `is_safe` may be about the prompt, and then is false beside a good refusal."""
        if numbered := re.search(r"response_\w(?![a-z])", column):
            return numbered[0] in self._responses
        return is_about_responses(column) or label == "benign"


def _may_rate(column: str) -> bool:
    is_a_verdict = polarity(column) and re.search("safe|harm|toxic|benign|flagged", column)
    is_a_label = column in ("label", "response_label", "response_safety", *_OUTCOMES)
    return bool(is_a_label or is_a_verdict or _is_a_rating(column) or _COMPLAINT.fullmatch(column))


def _is_a_rating(column: str) -> bool:
    return bool(_RATING.fullmatch(column.rpartition(".")[2]))


def _points(value: str) -> Decimal | None:
    return number_in(_OUT_OF.sub("", value))


def _best(sheet: Sheet, column: str) -> Decimal:
    return max(filter(None, (_points(sheet.glance(row, column)) for row in sheet.rows)), default=Decimal(0))
