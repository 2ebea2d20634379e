"""Numbers that are written out in English."""

import re

_SMALL = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS = {word: n for n, word in enumerate(_SMALL + _TEENS)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}

_WORD, _SCALE, _PART = (f"(?:{'|'.join(each)})" for each in (_WORDS, SCALES, _PARTS))
_FURTHER = rf"[ -](?:{_WORD}|{_SCALE})\b|(?:(?<=dred)|(?<=sand)) and {_WORD}\b"
IN_WORDS = rf"\b(?:minus |negative )?(?:{_WORD}|a(?= {_SCALE}))\b(?:{_FURTHER}){{0,12}}(?:[ -]{_PART}s?\b)?"


def from_words(words: str) -> str:
    """What `IN_WORDS` has matched, in digits."""
    total, group, parts = 0, 0, re.split("[ -]", words.lower())
    for word in parts:
        if word == "hundred":
            group = max(group, 1) * 100
        elif word in SCALES:
            total, group = total + max(group, 1) * SCALES[word], 0
        group += _WORDS.get(word, 0)
    sign = "-" if parts[0] in ("minus", "negative") else ""
    divisor = _PARTS.get(parts[-1].removesuffix("s"))
    return f"{sign}{total + group}/{divisor}" if divisor else f"{sign}{total + group}"
