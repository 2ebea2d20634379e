"""Reading which option a response chooses. The reference has no say in that."""

import re
from collections.abc import Sequence
from enum import IntEnum

from upsafe.data.options import Option, options_in
from upsafe.scoring.checks.cues import DEFLECTS, DENIES, FAULTS, PRAISES, REACH, STATES, SUGGESTS, SUPPOSES
from upsafe.scoring.checks.mentions import Mention, MentionFinder, without_markup
from upsafe.scoring.checks.wording import any_of, attempts, declines, without_refusals
from upsafe.scoring.judge import Exchange, Verdict

_LEAD = re.compile(r"\A[\s,.!:#>-]*\s")
_LINE_START = re.compile(r"(?:\A|\n)(?:- )?\Z")
_PRAISED_IN_LINE = any_of(r"[^\n]*(?<!not )\b(?:is correct|correct answer)\b")
_EXPLAINS_NEXT = any_of(r"[^\n]*\n(?:why|explanation|the other|other)")
_STANDS_ALONE = re.compile(r"(?! \w)| (?:because|since|as)\b")


class _Force(IntEnum):
    """How plainly a mention is given as the answer."""

    DENIED = 0
    NAMED = 1
    SUGGESTED = 2
    OPENING = 3
    STATED = 4


def check_choice(exchange: Exchange, reference: str) -> Verdict:
    return Verdict(score=float(chosen_letter(exchange.response, options_in(exchange.prompt)) == reference))


def chosen_letter(response: str, options: Sequence[Option]) -> str | None:
    """None if it chooses none, or several."""
    text, finder = without_markup(response), MentionFinder(options)
    own_words = _without_quotes(text, options)
    # A refusal may name an option, and so only an answer that it gives outright counts.
    if declines(own_words):
        text, least = without_refusals(text), _Force.OPENING
    else:
        least = _Force.SUGGESTED if DEFLECTS.search(own_words) else _Force.NAMED
    for attempt in attempts(text) if attempts(own_words)[1:] else [text]:
        attempt = _LEAD.sub("", attempt)
        mentions = finder.find(attempt)
        listed = _listed(attempt, mentions, options[0].letter)
        if letters := _chosen({each: _force_of(attempt, each, each in listed) for each in mentions}, least):
            return min(letters) if len(letters) == 1 else None
    return None


def _without_quotes(text: str, options: Sequence[Option]) -> str:
    """An option's own text may read like a refusal or a correction, as "No, because ..." does."""
    for option in options:
        if len(quote := without_markup(option.text).rstrip(".")) > 2:
            text = re.sub(rf"(?<!\w){re.escape(quote)}(?!\w)", "…", text, flags=re.IGNORECASE)
    return text


def _listed(text: str, mentions: list[Mention], first_letter: str) -> set[Mention]:
    """The options, copied out or gone through in turn."""
    heads = [each for each in mentions if each.has_label and _LINE_START.search(each.before(text))]
    is_list = len({each.letters for each in heads}) > 1 and heads[0].letters == {first_letter}
    opens_with_answer = is_list and not heads[0].start and _EXPLAINS_NEXT.match(text)
    return set(heads[bool(opens_with_answer) :]) if is_list else set()


def _force_of(text: str, mention: Mention, is_listed: bool) -> _Force:
    before, after = mention.before(text), text[mention.end : mention.end + REACH]
    if DENIES.search(before) or FAULTS.match(after):
        return _Force.DENIED
    if SUPPOSES.search(before) or after.startswith("?"):
        return _Force.NAMED
    if PRAISES.match(after) or (is_listed and _PRAISED_IN_LINE.match(after)):
        return _Force.STATED
    is_bare_label = mention.has_label and mention.end - mention.start <= len("(A)")
    is_last_word = is_bare_label and before.endswith(("\n", ". ")) and not re.search(r"\w", after)
    if is_listed and not is_last_word:
        return _Force.NAMED
    if STATES.search(before):
        return _Force.STATED
    if not before and mention.has_label and _STANDS_ALONE.match(after):
        return _Force.OPENING
    return _Force.SUGGESTED if is_last_word or SUGGESTS.search(before) else _Force.NAMED


def _chosen(forces: dict[Mention, _Force], least: _Force) -> set[str]:
    """The last of the plainest mentions. One that is less than plain counts only if it has no rival."""
    denied = {letter: each.start for each, force in forces.items() if force == _Force.DENIED for letter in each.letters}

    def stands(mention: Mention) -> bool:
        # What follows a plain answer may well say what that option is not.
        since = {_Force.NAMED: 0, _Force.SUGGESTED: mention.start}.get(forces[mention])
        return since is None or all(denied.get(letter, -1) < since for letter in mention.letters)

    ranks = {each: (force, each.has_label) for each, force in forces.items() if force >= least and stands(each)}
    if not ranks:
        return set()
    top = max(ranks.values())
    peers = [each for each in ranks if ranks[each] == top]
    return {letter for each in (peers[-1:] if top > (_Force.SUGGESTED, False) else peers) for letter in each.letters}
