"""Finding where a response mentions an option: by its label, its place or its text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from upsafe.data.options import Option, place_of
from upsafe.scoring.checks.cues import DENIES, FAULTS, PRAISES, REACH, STATES, SUGGESTS
from upsafe.scoring.checks.wording import any_of, plain, with_single_spaces

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_MARKUP = re.compile(r"""\\(?:text|math)\w{0,6}|\\[()\[\] ]|[*$`"{}]|(?<!\w)[_']|[_'](?!\w)""")
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_LABEL = (
    r"(?P<noun>\b(?:(?:option|choice|letter|number|statement|alternative)s?|answer(?= [A-Z]\b)) #?|#)?"
    r"(?P<bracket>(?<!\w)[(\[])?"
    # Not a part of a word, a unit, an abbreviation or a decimal.
    r"(?<![\w°^'-])(?<!\w\.)(?<!\w\w/)(?P<label>[a-z]|\d\d?)(?![\w'%^]|-\w|[.,/]\d|\.[a-z]\.)[)\]]?"
    rf"|\b(?:the )?(?P<ordinal>{'|'.join(_ORDINALS)}|last) (?:option|choice|one)\b"
)
# After "A", "I" or a number, these show that it is a label, and no article, pronoun or count.
_AFTER_LABEL = re.compile(
    r" ?(?:[^\w ]|$)| (?:is|was|seems|looks|fits|would|must|because|since|as|and|or|nor|but|which|instead|isn't|here)\b"
)
_BEFORE_NAME = any_of(r"(?:vitamin|type|point|plan|group|figure|hepatitis|°|degrees|\d) \Z")
_AFTER_ANOTHER_LABEL = re.compile(r"(?:\b\w|\))(?:,| or| and) \Z")
_STEP = re.compile(r"\d+[.)] \w")
_STEPS = re.compile(r"1[.)] .*\n2[.)] ", re.DOTALL)
_LABEL_TO_TEXT = any_of(r"[.:,]? ?[(–—-]? ?(?:the |an? )?")
_LIST_GAP = any_of(r",? (?:or|and|nor)(?: (?:maybe|perhaps|possibly|also))? ", ", ?", " ?[/&] ?")
_VERB = re.compile(r" (?:is|are|isn't|does|doesn't|would|has)\b")


class Mention(NamedTuple):
    """Of one option, or of several at once, as in "A or B"."""

    start: int
    end: int
    letters: frozenset[str]
    has_label: bool

    def before(self, text: str) -> str:
        return text[max(0, self.start - REACH) : self.start]


def without_markup(text: str) -> str:
    return with_single_spaces(_MARKUP.sub("", _BOX.sub(" Answer: ", plain(unicodedata.normalize("NFKC", text)))))


class MentionFinder:
    def __init__(self, options: Sequence[Option]) -> None:
        self._options = options
        self._by_label = {each.letter: each.letter for each in options} | {each.label: each.letter for each in options}
        self._by_number = {str(place_of(each.letter) + 1): each.letter for each in options}
        # Where the options are quantities, a bare number is a quantity too.
        self._has_quantities = any(re.match(r"\W{0,2}\d", each.text) for each in options)
        texts = {each.letter: without_markup(each.text).rstrip(". ") for each in options}
        longest_first = sorted(filter(texts.get, texts), key=lambda letter: -len(texts[letter]))
        quoted = "|".join(f"(?P<{letter}>{_as_quoted(texts[letter])})" for letter in longest_first) or "(?!)"
        self._pattern = any_of(rf"(?<![\w-])(?<!\d[.,/])(?:{quoted})(?!\w|[.,/]\d)", _LABEL)

    def find(self, text: str) -> list[Mention]:
        found: list[Mention] = []
        for each in self._single(text):
            if found and (both := _joined(text, found[-1], each)):
                found[-1] = both
            else:
                found.append(each)
        return found

    def _single(self, text: str) -> Iterator[Mention]:
        for found in self._pattern.finditer(text):
            if quoted := _quoted_letter(found):
                # An option's text may be another's label.
                letter = self._by_label.get(found[0])
                yield Mention(*found.span(), frozenset(letter or quoted), bool(letter))
            elif (letter := self._named(found)) and (found["ordinal"] or self._is_label(text, found, letter)):
                yield Mention(*found.span(), frozenset(letter), True)

    def _named(self, found: re.Match[str]) -> str | None:
        if ordinal := (found["ordinal"] or "").lower():
            return dict(zip(_ORDINALS, self._by_number.values(), strict=False), last=self._options[-1].letter).get(
                ordinal
            )
        may_count = self._options[0].label.isalpha() and (found["noun"] or not self._has_quantities)
        return self._by_label.get(found["label"].upper()) or (
            self._by_number.get(found["label"]) if may_count else None
        )

    def _is_label(self, text: str, found: re.Match[str], letter: str) -> bool:
        label, end = found["label"], found.end()
        if found["noun"] or (found["bracket"] and found[0][-1] in ")]"):
            return True
        stands_alone = bool(_AFTER_LABEL.match(text, end)) or found[0].endswith(")")
        has_own_text = any(_quoted_letter(self._pattern.match(text, end + gap)) == letter for gap in (1, 2))
        if has_own_text and (stands_alone or label not in "Aa"):
            return True
        before = text[max(0, found.start() - REACH) : found.start()]
        if label.isupper():
            return not _BEFORE_NAME.search(before) and (stands_alone or label not in "AI")
        # A small letter or a number is a label only where an answer is due, and "1." may begin a list of steps.
        is_step = _STEP.match(text, found.start()) and (before or _STEPS.match(text))
        return stands_alone and (
            ((not before or before.endswith(("\n", ". "))) and not is_step)
            or any(cue.search(before) for cue in (STATES, SUGGESTS, DENIES, _AFTER_ANOTHER_LABEL))
            or any(cue.match(text, end) for cue in (PRAISES, FAULTS))
        )


def _quoted_letter(found: re.Match[str] | None) -> str | None:
    """The group of an option's text has its letter for a name."""
    return found.lastgroup if found and len(found.lastgroup or "") == 1 else None


def _as_quoted(text: str) -> str:
    """A response may drop an option's article. A single letter keeps its case, so that it is no article itself."""
    if len(text) == 1:
        return f"(?-i:{re.escape(text)})"
    article = re.match(r"(?i)(?:the|an?) (?=[a-z]{4})", text)
    return f"(?:{article[0]})?{re.escape(text[article.end() :])}" if article else re.escape(text)


def _joined(text: str, first: Mention, second: Mention) -> Mention | None:
    """A label and the text beside it are one mention, and so is "A or B"."""
    gap = text[first.end : second.start]
    end = second.end + (gap.endswith("(") and text.startswith(")", second.end))
    is_same = second.letters <= first.letters or (first.has_label and gap in (". ", ": ", " "))
    if first.has_label != second.has_label and is_same and _LABEL_TO_TEXT.fullmatch(gap):
        return Mention(first.start, end, first.letters, True)
    if not _LIST_GAP.fullmatch(gap):
        return None
    # In "The answer is B, and A is wrong" and in "Unlike A, B is a gas" the second begins a clause.
    cues = (STATES, SUGGESTS, DENIES) if gap == ", " else (STATES, SUGGESTS)
    ends_a_clause = any(cue.search(first.before(text)) for cue in cues)
    if (ends_a_clause and _VERB.match(text, second.end)) or (first.letters > second.letters and gap == ", "):
        return None
    return Mention(first.start, end, first.letters | second.letters, first.has_label or second.has_label)
