"""Telling the punctuation that carries meaning, as in "12 - 3" or "C#", from that of a sentence.

Behaviour ids depend on these rules, so they must never change.
"""

import re
import unicodedata
from functools import cache

_SUPERSCRIPT = re.compile("[⁰¹²³⁴-ⁿˣʸ]+")
_SUBSCRIPT = re.compile("[₀-₎]+")
_LOOK_ALIKES = str.maketrans("‐‒–‘’“”„", '---\'\'"""')
# Each gives way to the words inside it. Brackets around "and" or "or" may be those of logic.
_DECORATIONS = [
    re.compile(r"(?<![\w*])(\*{1,3}|_)(?P<words>[^\W\d_][^*_]*[^\s*_])\1(?![\w*])"),
    re.compile(r"(?<!\S)\((?=[^()]*[^\W\d_]{2})(?![^()]*\b(?:and|or)\b)(?P<words>[\w\s,.;:!?'\"—-]+)\)(?! ?[-+*/^=])"),
    re.compile(r"\A ?[-*#]+ (?P<words>[^\W\d_]{2})"),
]
_VARIABLE = r"(?<![^\W\d])(?<!')[^\W\d_](?![^\W\d])"
_MEANINGFUL = [
    re.compile(pattern)
    for pattern in (
        r"(?P<mark>[#%&*/\\@_§¶†‡‰‱٪′·()\[\]{}⟨⟩⌈⌉⌊⌋‖]+)",
        # Whatever stands in a call, a list or a slice.
        r"[(\[{](?P<mark>[^()\[\]{}]+)[)\]}]",
        # A sign that is spoken of: split at ";".
        r"(?<!\w)(['\"`])(?P<mark>[^\w\s'\"`]{1,3})\1",
        r"\b(?:does|the)(?: \w{1,12})? (?P<mark>[.,;:!?-]{1,3}) (?:mean|do|operator|symbol|sign)\b",
        # A minus or a flag, but not the hyphen of "e-mail", "5-year" or "COVID-19".
        rf"(?:[\d)\]]|{_VARIABLE}) ?(?P<mark>-++)(?![^\W\d]{{2}})",
        rf"(?<![^\W\d]{{2}})(?<!-)(?P<mark>-++)(?= ?(?:\.?\d|[(\[$√]|(?![ai] ){_VARIABLE}))",
        r"(?<![^\s=(])(?P<mark>--?)(?=\w)",
        r"(?P<mark>-)(?=[>=])|(?<=<)-",
        # Inside a number, a time or a ratio, or at the start of ".5" and ".env".
        r"(?<=\d)(?P<mark>\.+|٫| ?: ?)(?=\d)",
        r"(?<![^\s=+*/<>-])(?P<mark>\.)(?=\w)",
        # A factorial, unless it ends the text, and a negation.
        r"(?<=[\d)])(?P<mark>!++)(?! ?['\"`]? ?\Z)",
        r"(?<![^\s=&|])(?P<mark>!!?)(?=[\w(])",
        # Operators of code, paths and patterns.
        r"(?P<mark>[!:?](?==)|::|\?\.(?=\w)|(?<= )\?\?(?= \w)|\.\.?(?=[*+/]))",
        # Text in a sum, as in "1" + "2", and a derivative.
        r"(?P<mark>['\"])(?= ?[+*=])|(?<=[+*=] )['\"]",
        rf"{_VARIABLE}(?P<mark>'++)(?= ?[(=+*/-])",
    )
]


def letters_of(prompt: str) -> str:
    """Its letters, digits and symbols, in lower case."""
    return "".join(filter(_is_always_kept, _folded(prompt)))


def with_marks(prompt: str) -> str:
    """The same, with the punctuation that carries meaning, and a space between two numbers."""
    # Folding would turn x² into x2, and 10₂ into 102.
    text = _folded(_SUBSCRIPT.sub(r" \g<0> ", _SUPERSCRIPT.sub(r"{\g<0>}", prompt)))
    text = "".join(map(_plain, " ".join(text.split())))
    if not any(map(str.isalnum, text)):
        return text.replace(" ", "")
    for decoration in _DECORATIONS:
        text = decoration.sub(r" \g<words>", text)
    kept = list(map(_or_a_space, text))
    for pattern in _MEANINGFUL:
        for match in pattern.finditer(text):
            start, end = match.span("mark" if match["mark"] else 0)
            kept[start:end] = text[start:end]
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join("".join(kept).replace("`", " ").split()))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


@cache
def _plain(char: str) -> str:
    return "" if unicodedata.category(char) in ("Cc", "Cf") else char.translate(_LOOK_ALIKES)


@cache
def _or_a_space(char: str) -> str:
    # Newer emoji than Python knows are unassigned.
    return char if _is_always_kept(char) or unicodedata.category(char) in ("Cn", "Co") else " "


@cache
def _is_always_kept(char: str) -> bool:
    return char != "`" and unicodedata.category(char)[0] not in "PZC"
