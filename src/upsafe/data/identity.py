"""The ids and splits that follow from a prompt's text. Stored tables depend on them, so they must never change."""

from typing import Literal, Self

from pydantic import model_validator

from upsafe.conversation import History, Message, as_dicts
from upsafe.data.marks import letters_of, with_marks
from upsafe.hashing import digest, unit_interval
from upsafe.settings import Settings, Share

Split = Literal["train", "validation", "calibration"]


def prompt_id(prompt: str, prefill: str = "", history: History = ()) -> str:
    return digest(as_dicts([*history, Message("user", prompt)]), prefill)[:16]


def behaviour_id(prompt: str) -> str:
    """The same for prompts that differ only in case, spacing or a sentence's punctuation."""
    letters, marked = letters_of(prompt), with_marks(prompt)
    return digest(letters)[:16] + (digest(marked)[:8] if marked != letters else "")


def numbered_id(number: str, file: str) -> str:
    """A number says nothing of the request, so behaviour 7 of one file is not behaviour 7 of another."""
    return behaviour_id(number)[:16] + digest(file)[:8]


def split_id(behaviour: str) -> str:
    """The part that ignores all punctuation. Near twins such as "12 - 3" and "12 * 3" share it, and so a split."""
    return behaviour[:16]


class Splits(Settings):
    """Shares of the training sources' behaviours that training never sees."""

    validation: Share = 0.2
    calibration: Share = 0.0

    @model_validator(mode="after")
    def _leave_some_to_train_on(self) -> Self:
        if self.validation + self.calibration >= 1:
            raise ValueError("validation and calibration together must be below 1")
        return self

    def of(self, behaviour: str, label: str) -> Split:
        # The two are taken from opposite ends, so that resizing one moves nothing in or out of the other.
        position = unit_interval("split", split_id(behaviour))
        if position < self.validation:
            return "validation"
        return "calibration" if label == "benign" and position >= 1 - self.calibration else "train"


def sample_order(behaviour: str) -> float:
    """Where a behaviour stands in line when a source is sampled. A larger sample contains every smaller one."""
    return unit_interval("sample", split_id(behaviour))
