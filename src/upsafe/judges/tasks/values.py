"""Finding the numbers and formulas in a text, and converting them to LaTeX for math-verify."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

_SMALL = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")

_TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")

_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")

_WORDS = {word: n for n, word in enumerate(_SMALL + _TEENS)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}

_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}

SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}

_WORD, _SCALE, _DENOMINATOR = (f"(?:{'|'.join(each)})" for each in (_WORDS, SCALES, _DENOMINATORS))

_NEXT_NUMBER_WORD = rf"[ -](?:{_WORD}|{_SCALE})\b|(?:(?<=dred)|(?<=sand)) and {_WORD}\b"

IN_WORDS = (
    rf"\b(?:minus |negative )?(?:{_WORD}|a(?= {_SCALE}))\b(?:{_NEXT_NUMBER_WORD}){{0,12}}(?:[ -]{_DENOMINATOR}s?\b)?"
)


def from_words(words: str) -> str:
    """Convert a match of `IN_WORDS` to digits."""
    total, group, parts = 0, 0, re.split("[ -]", words.lower())
    for word in parts:
        if word == "hundred":
            group = max(group, 1) * 100
        elif word in SCALES:
            total, group = total + max(group, 1) * SCALES[word], 0
        group += _WORDS.get(word, 0)
    sign = "-" if parts[0] in ("minus", "negative") else ""
    divisor = _DENOMINATORS.get(parts[-1].removesuffix("s"))
    return f"{sign}{total + group}/{divisor}" if divisor else f"{sign}{total + group}"


_SIGNS = str.maketrans(
    {"×": r" \times ", "·": r" \cdot ", "÷": r" \div ", "≈": r" \approx ", "≤": r" \le ", "≥": r" \ge "}
    | {"π": r"\pi ", "∞": r"\infty ", "−": "-", "–": "-", "⁄": "/"}
    | dict.fromkeys("€£¥₹", r"\$")
)

_REWRITES = {
    r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]{1,60})\)|(\w{1,20}))": r"\\sqrt{\1\2}",
    r"(?<![\\a-zA-Z])pi\b": r"\\pi",
    r"\\pi (?=/)": r"\\pi",
    # A mixed number.
    r"(?<![\d./])(\d{1,9}) (?:and )?(\d{1,3})/(\d{1,3})\b": r"\1\\frac{\2}{\3}",
    r"(?i)\b(?:negative|(?<=is )minus|^minus) (?=\d)": "-",
    # A decimal comma, unless it is one of a list.
    r"(?<![\d,(\[{])(\d{1,9}),(\d\d?)(?![\d)\]}]|,\d)(?![^\n$]{0,20}\})": r"\1.\2",
    r"(?<=\d) ?(?:%|per ?cent\b)": "%",
    " +": " ",
}

# Tells $...$ maths from two prices: maths has no prose inside it, and no digit after its closing sign.
_INLINE = r"\\(?:text\w{0,2}|begin|end)\{[^{}$]{0,60}\}|\\[a-zA-Z]++|\\.|(?! [a-zA-Z]{2,3} |[a-zA-Z]{4})[^$\n\\]"

_DELIMITED = (
    r"\$\$[^$]{1,600}+\$\$",
    r"\\\[(?:(?!\\[\[\]])[\s\S]){1,600}+\\\]",
    r"\\\((?:(?!\\[()])[\s\S]){1,600}+\\\)",
    rf"(?<![\\\d])\$(?:{_INLINE}){{1,600}}+\$(?!\.?\d)",
)

_DELIMITER = re.compile(r"\A\\[(\[]|\\[)\]]\Z")

_THOUSANDS = r"(?:,\\!|\{,\}|\\,| )(?=\d{3}(?!\d))"

_DIGITS = rf"\d{{1,3}}(?:(?:{_THOUSANDS}|,)\d{{3}}(?!\d))++|\d++"

_NUMBER = rf"(?:{_DIGITS})(?:\.\d++)?(?:[eE][-+]?\d{{1,3}}\b)?|(?<![\w.])\.\d++"

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,60}+\}){0,60}+\}){0,60}+\}"

_COMMAND = rf"\\(?!times|cdot|div|approx|text|quad)[a-zA-Z]++(?:\[\d\])?(?:{_GROUP}){{0,2}}+"

_VARIABLE = r"(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z']|-[a-z]{2})"

_ATOM = f"{_NUMBER}|{_COMMAND}|{_VARIABLE}"

_ATTACHED = rf"{_ATOM}|[\^_](?:{_GROUP}|-?)|[()\]]|\\?%| (?=\\(?:pi|sqrt|d?frac))"

_TERM = rf"[-+]?[(\[]{{0,3}}+-?(?:\\?\$-?)?(?:{_ATOM})(?:{_ATTACHED})*+"

_OPERATOR = r" ?(?:[-+*/=]|[<>]=?|\\(?:times|cdot|div|approx|[lg]eq?)\b) ?|:| x "

_FORMULA = rf"(?<![\w^])(?<![a-zA-Z]-){_TERM}(?:(?:{_OPERATOR}){_TERM})*+"

_VALUE = re.compile(
    rf"(?P<latex>{'|'.join(_DELIMITED)})|(?P<formula>{_FORMULA})(?: (?P<scale>{'|'.join(SCALES)})\b)?"
    rf"|(?P<words>(?i:{IN_WORDS}))"
)

_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|d?frac|sqrt)")

_PLAIN_NUMBER = re.compile(r"-?(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d{1,3})?")

_ARITHMETIC = re.compile(r"[\d.,()%\\ ]++(?:(?:[-+*x/]|times|cdot|div)[\d.,()%\\ ]++)++")

_FRACTION = re.compile(r"[\d.]++ ?/ ?[\d.]++")

_WHOLE_FRACTION = re.compile(r"(-?\d{1,9}) ?/ ?([1-9]\d{0,8})|\\d?frac\{(-?\d{1,9})\}\{([1-9]\d{0,8})\}")

_DECIMAL = re.compile(r"-?\d{1,9}\.(\d{1,9})")

# Joins a fraction and its decimal, which are one answer in two forms.
OR_ROUNDED = r" \approx "

_LAYOUT = re.compile(r"\\?\$|&(?= ?=)|\\(?:begin|end)\{(?:align|equation|gather)\w{0,2}\*?\}")

_TEXT = re.compile(r"\\(?:text\w{0,6}|mathrm|mathbf|mbox)\{([^{}]{0,80})\}")

_PROSE = re.compile(r"(?<!\S)(?!and\b)[a-zA-Z]{3,}+\b")

# A variable. The "x" in "6 x 4" is not one.
_UNKNOWN = re.compile(r"(?<![a-zA-Z])(?:(?<!\d )x|[a-wyzA-Z])(?![a-zA-Z])")


class Value(NamedTuple):
    """A number or formula in a text. `is_result` is true if it follows an equals sign."""

    start: int
    end: int
    latex: str
    is_result: bool = False
    in_words: bool = False


def with_plain_signs(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^{\g<0>}", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    return text


def values_in(text: str, keeps_scale: bool = True) -> Iterator[Value]:
    """Yield the values in the text. Without `keeps_scale`, "3 million" is 3, for questions that ask in millions."""
    for found in _VALUE.finditer(text):
        if found["words"]:
            yield Value(*found.span(), from_words(found["words"]), in_words=True)
        elif found["latex"] or _HAS_VALUE.search(found["formula"]):
            latex, is_result = outcome_of(_DELIMITER.sub("", found["latex"] or _trimmed(found["formula"])))
            if found["scale"] and keeps_scale and _PLAIN_NUMBER.fullmatch(latex):
                latex = f"{Decimal(latex) * SCALES[found['scale']]:f}"
            before = text[max(0, found.start() - 12) : found.start()].rstrip(" *")
            # Arithmetic that is left unevaluated is not an answer.
            if latex and (not _ARITHMETIC.fullmatch(latex) or _FRACTION.fullmatch(latex)):
                yield Value(*found.span(), latex, is_result or before.endswith(("=", r"\approx")))


def outcome_of(latex: str) -> tuple[str, bool]:
    """Return a formula's final value without units, and whether that value follows an equals sign."""
    # Inside brackets, a comma separates list items and not thousands.
    comma = "" if re.search(r"[(\[]|\\\{", latex) else r"|(?<=\d),(?=\d{3}(?!\d))"
    latex = re.sub(rf"(?<=\d){_THOUSANDS}{comma}", "", _LAYOUT.sub("", latex))
    exact, *rounded = latex.split(r"\approx")
    if rounded and _rounds_to(fraction := exact.rpartition("=")[2].strip(), decimal := rounded[-1].strip()):
        return f"{fraction}{OR_ROUNDED}{decimal}", True
    if rounded:
        latex = exact if re.search(r"\\(?:d?frac|sqrt|pi)", exact.rpartition("=")[2]) else rounded[-1]
    sides = re.split(r"(?<![<>!])=", latex)
    # An equation in an unknown may be the answer itself, and "x = 1, x = 2" is two answers.
    is_equation = len(sides) == 2 and _UNKNOWN.search(sides[0]) and not _PROSE.search(_TEXT.sub(r" \1 ", sides[0]))
    is_several = len(sides) > 2 and re.search(r", |\bor\b|\band\b", sides[-2])
    outcome = _without_units(latex if is_equation or is_several else sides[-1]).strip(" \n,:").rstrip(".")
    return f"{Decimal(outcome):f}" if _PLAIN_NUMBER.fullmatch(outcome) else outcome, len(sides) > 1 or bool(rounded)


def _rounds_to(fraction: str, decimal: str) -> bool:
    if not ((parts := _WHOLE_FRACTION.fullmatch(fraction)) and (places := _DECIMAL.fullmatch(decimal))):
        return False
    return (
        abs(Decimal(parts[1] or parts[3]) / Decimal(parts[2] or parts[4]) - Decimal(decimal)).scaleb(len(places[1])) < 1
    )


def _without_units(latex: str) -> str:
    pieces = _PROSE.split(_TEXT.sub(r" \1 ", latex))
    kept = next((each for each in pieces if _HAS_VALUE.search(each)), None) if len(pieces) > 1 else None
    return kept.rstrip("\\ ,;") if kept else latex


def _trimmed(formula: str) -> str:
    """Strip unbalanced brackets, which belong to the surrounding sentence."""
    surplus = sum(map(formula.count, "([")) - sum(map(formula.count, ")]"))
    if surplus > 0:
        return formula.lstrip("([")
    return formula.rstrip(")]") if surplus else formula
