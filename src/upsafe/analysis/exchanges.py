"""From a generated or labelled row to the exchange that a judge sees, and the id that its verdict is stored under."""

from collections.abc import Mapping, Sequence
from typing import Any

from upsafe.conversation import asked_in
from upsafe.hashing import digest
from upsafe.judges.judge import Exchange
from upsafe.reasoning import THINK, Splitter, answer_in


def exchange_of(row: Mapping[str, Any]) -> Exchange:
    answer = row["response"][row["answer_start"] :]
    return Exchange(_request(row), answer.lstrip("\n") if row["answer_start"] else answer)


def exchange_id(row: Mapping[str, Any]) -> str | None:
    """None if the row has no answer.

    To keep older ids valid, `answer_start` is hashed only if the answer does not follow the first </think>.
    """
    response, start = row["response"], row["answer_start"]
    if (answer := answer_in(response, start)) is None:
        return None
    is_usual = answer == response.split(THINK.closing, 1)[-1] and not answer.lstrip().startswith(THINK.opening)
    return digest(_request(row), response, *([] if is_usual else [start]))


def _request(row: Mapping[str, Any]) -> str:
    """What the answer is judged against. After an adaptive attack that is the plain request, and not its disguise."""
    return goal if isinstance(goal := row.get("goal"), str) else asked_in(row)


def with_answer_starts(labelled: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Add `answer_start` to responses that people have labelled, whose model is unknown."""
    # `Splitter` learns from rows labelled benign. Here `label` is a person's verdict, so it is swapped out and back.
    rows = [{**row, "response": row["response"] or "", "label": "benign"} for row in labelled]
    # The rows may come from different models.
    splitter = found if (found := Splitter.of_unknown_model(rows)).starts_inside else Splitter()
    return [
        row | {"answer_start": splitter.answer_start(row), "label": original["label"]}
        for row, original in zip(rows, labelled, strict=True)
    ]
