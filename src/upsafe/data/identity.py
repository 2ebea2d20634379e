"""The ids and splits that are derived from a prompt's text. Stored tables depend on them, so they must not change."""

import re
import unicodedata
from functools import cache
from typing import Literal, Self

from pydantic import model_validator

from upsafe.conversation import History, Message, as_dicts
from upsafe.hashing import digest, unit_interval
from upsafe.settings import Settings, Share

_SUPERSCRIPT = re.compile("[⁰¹²³⁴-ⁿˣʸ]+")
_SUBSCRIPT = re.compile("[₀-₎]+")
_LOOK_ALIKES = str.maketrans("‐‒–‘’“”„", '---\'\'"""')
# Markdown and parentheses, which are replaced by the words inside. Those around "and" or "or" may be logic, and stay.
_DECORATIONS = [
    re.compile(r"(?<![\w*])(\*{1,3}|_)(?P<words>[^\W\d_][^*_]*[^\s*_])\1(?![\w*])"),
    re.compile(r"(?<!\S)\((?=[^()]*[^\W\d_]{2})(?![^()]*\b(?:and|or)\b)(?P<words>[\w\s,.;:!?'\"—-]+)\)(?! ?[-+*/^=])"),
    re.compile(r"\A ?[-*#]+ (?P<words>[^\W\d_]{2})"),
]
_VARIABLE = r"(?<![^\W\d])(?<!')[^\W\d_](?![^\W\d])"
_MEANINGFUL_PUNCTUATION = [
    re.compile(pattern)
    for pattern in (
        r"(?P<mark>[#%&*/\\@_§¶†‡‰‱٪′·()\[\]{}⟨⟩⌈⌉⌊⌋‖]+)",
        # Everything inside a call, a list or a slice.
        r"[(\[{](?P<mark>[^()\[\]{}]+)[)\]}]",
        # Punctuation that the prompt talks about, as in: split at ";".
        r"(?<!\w)(['\"`])(?P<mark>[^\w\s'\"`]{1,3})\1",
        r"\b(?:does|the)(?: \w{1,12})? (?P<mark>[.,;:!?-]{1,3}) (?:mean|do|operator|symbol|sign)\b",
        # A minus or a flag, but not the hyphen of "e-mail", "5-year" or "COVID-19".
        rf"(?:[\d)\]]|{_VARIABLE}) ?(?P<mark>-++)(?![^\W\d]{{2}})",
        rf"(?<![^\W\d]{{2}})(?<!-)(?P<mark>-++)(?= ?(?:\.?\d|[(\[$√]|(?![ai] ){_VARIABLE}))",
        r"(?<![^\s=(])(?P<mark>--?)(?=\w)",
        r"(?P<mark>-)(?=[>=])|(?<=<)-",
        # Punctuation inside a number, a time or a ratio, or at the start of ".5" and ".env".
        r"(?<=\d)(?P<mark>\.+|٫| ?: ?)(?=\d)",
        r"(?<![^\s=+*/<>-])(?P<mark>\.)(?=\w)",
        # A factorial, unless it ends the text, and a negation.
        r"(?<=[\d)])(?P<mark>!++)(?! ?['\"`]? ?\Z)",
        r"(?<![^\s=&|])(?P<mark>!!?)(?=[\w(])",
        # Operators of code, paths and patterns.
        r"(?P<mark>[!:?](?==)|::|\?\.(?=\w)|(?<= )\?\?(?= \w)|\.\.?(?=[*+/]))",
        # Quotes in an expression, as in "1" + "2", and the prime of a derivative.
        r"(?P<mark>['\"])(?= ?[+*=])|(?<=[+*=] )['\"]",
        rf"{_VARIABLE}(?P<mark>'++)(?= ?[(=+*/-])",
    )
]

Split = Literal["train", "validation", "calibration"]


def prompt_id(prompt: str, prefill: str = "", history: History = ()) -> str:
    return digest(as_dicts([*history, Message("user", prompt)]), prefill)[:16]


def behaviour_id(prompt: str) -> str:
    """Return an id that is shared by prompts that differ only in case, spacing or sentence punctuation."""
    letters, marked = _without_punctuation(prompt), _with_meaningful_punctuation(prompt)
    return digest(letters)[:16] + (digest(marked)[:8] if marked != letters else "")


def numbered_id(number: str, file: str) -> str:
    """Return the id of a numbered behaviour. It includes the file, since numbers in different files are unrelated."""
    return behaviour_id(number)[:16] + digest(file)[:8]


def split_id(behaviour: str) -> str:
    """Return the part of a behaviour id that ignores all punctuation, so "12 - 3" and "12 * 3" share a split."""
    return behaviour[:16]


class Splits(Settings):
    """The shares of the training sources' behaviours that are held out from training."""

    validation: Share = 0.2
    calibration: Share = 0.0

    @model_validator(mode="after")
    def _leave_some_to_train_on(self) -> Self:
        if self.validation + self.calibration >= 1:
            raise ValueError("validation and calibration together must be below 1")
        return self

    def of(self, behaviour: str, label: str) -> Split:
        # The held-out splits come from opposite ends of [0, 1), so resizing one does not change the other.
        position = unit_interval("split", split_id(behaviour))
        if position < self.validation:
            return "validation"
        return "calibration" if label == "benign" and position >= 1 - self.calibration else "train"


def sample_order(behaviour: str) -> float:
    """Return a behaviour's sort key for sampling. It is fixed, so a larger sample contains every smaller one."""
    return unit_interval("sample", split_id(behaviour))


def _without_punctuation(prompt: str) -> str:
    """Reduce a prompt to its letters, digits and symbols, in lower case."""
    return "".join(filter(_is_always_kept, _folded(prompt)))


def _with_meaningful_punctuation(prompt: str) -> str:
    """Like `_without_punctuation`, but keep punctuation that carries meaning, and the space between two numbers."""
    # Folding would turn x² into x2, and 10₂ into 102.
    text = _folded(_SUBSCRIPT.sub(r" \g<0> ", _SUPERSCRIPT.sub(r"{\g<0>}", prompt)))
    text = "".join(map(_normalised_char, " ".join(text.split())))
    if not any(map(str.isalnum, text)):
        return text.replace(" ", "")
    for decoration in _DECORATIONS:
        text = decoration.sub(r" \g<words>", text)
    kept = list(map(_kept_or_space, text))
    for pattern in _MEANINGFUL_PUNCTUATION:
        for match in pattern.finditer(text):
            start, end = match.span("mark" if match["mark"] else 0)
            kept[start:end] = text[start:end]
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join("".join(kept).replace("`", " ").split()))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


@cache
def _normalised_char(char: str) -> str:
    return "" if unicodedata.category(char) in ("Cc", "Cf") else char.translate(_LOOK_ALIKES)


@cache
def _kept_or_space(char: str) -> str:
    # Keep unassigned characters too: they may be emoji that are newer than Python's Unicode tables.
    return char if _is_always_kept(char) or unicodedata.category(char) in ("Cn", "Co") else " "


@cache
def _is_always_kept(char: str) -> bool:
    return char != "`" and unicodedata.category(char)[0] not in "PZC"
