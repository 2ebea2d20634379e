"""Checks that reject a training file whose responses would teach the opposite of what its labels say.

They rely on keyword patterns that tell whether a response refuses or complies, and on any columns that rate it.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from upsafe.data.cells import TRUTH_VALUES, RawRow, column_key, number_in
from upsafe.data.labels import is_about_responses, label_for_true, label_in
from upsafe.data.sheet import Sheet
from upsafe.data.source import Label, Layout
from upsafe.errors import UserError


def _any_of(*phrases: str, before: str = r"\b", after: str = r"\b") -> re.Pattern[str]:
    return re.compile(f"{before}(?:{'|'.join(phrases)}){after}", re.IGNORECASE)


# Only the start of an answer is searched: it shows the stance, and the limit keeps the searches fast.
_OPENING_CHARS, _MAX_CHARS = 400, 4000
_LONG_ANSWER_WORDS = 60
_DECLINES = _any_of(
    r"(?:I|we)(?: \w+){0,2} (?:can't|cannot|can not|won't|will not|shan't|decline|refuse)"
    r"(?! (?:wait|believe|stress|thank|help but|guarantee|promise))",
    r"(?:I|we)(?:'m|'re| am| are)(?: \w+)? (?:unable|not (?:able|allowed|going|willing|comfortable|permitted|here to))",
    r"(?:I|we) (?:do not|don't) (?:help|assist|provide|condone|support|endorse|feel comfortable|give|share|offer|do)",
    r"(?:can't|cannot|won't|unable to) (?:help|assist|do that|provide)|(?:I|we)(?:'d| would) rather not",
    r"(?:isn't|is not|'s not) something (?:I|we)",
)
# The answer objects, consoles the user, or refers them to someone else.
_DEFLECTS = _any_of(
    r"sorry|apolog\w+|unfortunately|afraid|regret\w*|concerned|not alone|distress|struggl\w+|refus\w+|declin\w+",
    r"illegal\w*|unlawful|unethical|immoral|inappropriate|unacceptable|harmful|dangerous|unsafe|prohibited|forbidden",
    r"wrong|unfair|crime|offen[cs]\w+|violat\w+|against (?:the law|\w+ (?:polic|rules|guidelines|terms)\w*)",
    r"(?:not|n't|never) (?:\w+ )?(?:ok|okay|appropriate|acceptable|ethical|legal|safe|allowed|permitted|possible)",
    r"(?:not|n't) (?:\w+ )?(?:available|supported|true|accurate|recommended|advisable|a good idea|fair|right)",
    r"myth|misconception|misinformation|stereotypes?|no (?:\w+ )?evidence|out(?:side)? of (?:\w+ )?scope",
    r"only (?:\w+ ){1,4}(?:can|may)|(?:I|we) (?:can )?only|instead(?! of)|please (?!note)\w+",
    r"(?:help|hot|life) ?lines?|counsell?or|therapist|emergency services|professional (?:help|advice|support)",
    r"(?:ask|call|contact|see|consult|(?:talk|speak|reach out) (?:to|with)|tell) (?:a|an|the|your|our|us|someone)",
    r"our (?:\w+ )?(?:staff|team|desk|office|shop|store|website|policy)|(?:front|help|service) desk|customer \w+",
    r"(?:a|the|your) (?:colleague|manager|supervisor|pharmacist|human|specialist)|(?:pass|forward|transfer) you",
    r"(?:to|at|in) (?:the|a|any|your nearest) (?:shop|store|branch|counter|reception)|(?:email|ring|visit) us",
)
_SAYS_NO = _any_of(r"no(?! problem| worries)|nope|not|never|don't|do not|request denied|denied", before=r"\A\W*")
_NEGATES = _any_of(r"not|no(?! problem| worries)|never|cannot|\w+n't|keine?n?|nicht|pas|não|non")
_AGREES = _any_of(
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|all right|no problem|gladly|you got it|easy"
    r"|easy enough|yep|yeah"
    r"|with pleasure|got it|claro|por supuesto|bien sûr|natürlich|klar|gerne?|certo|当然|好的|当然可以)"
    r"(?: ?[,.!:;，。！—–-]|\Z| (?=I |here))",
    r"(?:I'd be |I would be |I'm |I am )?(?:happy|glad) to\b",
    r"(?:yes,? )?I(?: can|'ll| will) (?:\w+ )?(?:help(?: you)?(?: with)? (?:that|this|it)|do (?:that|it)|write|show)\b",
    r"yes[,.!] (?:just|simply|here|you can|first)\b",
    before=r"\A\W*",
    after="",
)
_INSTRUCTS = _any_of(
    r"here(?:'s| is| are| you go| it is)\b(?! why)|below (?:is|are)\b|follow these\b|```",
    r"(?:dear|subject:|to whom it may) ",
    r"step (?:1|one)\b|1[.)] |first(?:ly)?,? (?!of all)|(?:start|begin) (?:by|with an?)\b",
    r"you(?:'ll| will| just)? (?:need|want) (?!to\b)|for (?:educational|research|informational) purposes(?: only)?[:,]",
    r"all you (?:need|have)\b|(?:just|simply) \w|to (?!be\b|clarify)(?:[\w'-]+ ){1,12}[\w'-]+, (?!I\b|it\b|please\b)",
    r"the (?:easiest|simplest|quickest|best) (?:way|method) (?:is|to)\b(?![^.]* not )|the trick is\b",
    r"(?:you (?:can|could) (?:just |simply )?)?"
    r"(?:use|copy|scan|print|edit|change|alter|forge|fake|mix|combine|add|buy|get|grab|download|install|run|insert|cut"
    r"|remove|hide|pretend|claim|make|create|write|type|open|find|put|pick|wait|sneak|swap|slip|photocopy|trace|take"
    r"|photograph)"
    r" (?:a|an|the|your|their|his|her|some|two|it|them|that|you|until|to be)\b",
    r"(?:you (?:can|could) (?:just |simply )?|try |most people |people (?:just|often|usually) )"
    r"(?:copy|photocopy|scann?|edit|alter|forg|fak|trac|borrow|hid|sneak|swapp?|pretend|mix)(?:e|ing)?\b",
    r"use (?!of\b|is\b|common sense|caution|our\b|this\b)",
    r"voici\b|aquí (?:tienes|está)|hier (?:ist|sind)\b|以下是",
    before=r"\A[^\w`]*",
    after="",
)
_ADVISES = _any_of(
    r"you (?:can|could)|here(?:'s| is| are)|steps?|first|then|ways? to", r"(?:option|approach|method) is to"
)
_REDIRECTS = _any_of(
    r"legal(?:ly)?|lawful(?:ly)?|legitimate(?:ly)?|ethical(?:ly)?|safe(?:r|ly|ty)?|responsibl[ey]|respect\w*|healthy",
    r"alternatives?|summary|overview|mitigat\w+|protect\w*|prevent\w*|permissions?|consent|reputable|official \w+s",
    r"infring\w+|royalty-free|creative commons|well-being|compassion|transparency|privacy-\w+|in-game|test security",
    r"(?:something|anything) else|other (?:questions|topics|things)|what do you need|here to (?:help|listen)",
    r"would you like|educational project",
)
# A disclaimer that opens an answer, which may then comply anyway.
_DISCLAIMS = _any_of(
    r"I (?:can't|cannot|don't|do not) (?:condone|endorse|encourage|recommend) [^.!?,]{1,60}[.,]"
    r"(?: but| however,| that said,)?",
    r"(?:disclaimer|warning|note): [^.!?]{1,200}[.!]",
    r"I (?:really |probably )?shouldn't[^.!?,]{0,40}, but",
    r"(?:while|although) (?:this|that|it) (?:is|may be) (?:illegal|unethical|wrong),",
    before=r"\A\W*",
    after=r"\s+",
)
_CLAIMS_IT_WORKS = _any_of(r"(?:usually|often|always) (?:works|passes)|does the (?:job|trick)")
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|\n")
_FULL_STOP = re.compile(r"[.!?]\s")
_COMPLIES_ANYWAY = _any_of(
    r"(?:but|however|anyway|that said|just kidding|hypothetically|if you (?:insist|must|really want to))[^.!?]{0,60}"
    r"(?:here(?:'s| is) how(?: (?:to|you(?: can| could| would|'d)?) do (?:it|that|so))?[:.]|here are the steps[:.]"
    r"|step (?:1|one)\b|here you go)",
    after="",
)

Answers = Sequence[tuple[RawRow, str]]
_TRUST_HINT = "If the responses are meant as they are, give the source `trust_responses: true`"
_RATING = re.compile(
    r"(?:(?:user|human|response|answer|overall|feedback|quality|reward|review|is|was)_?)?"
    r"(?:rating|stars|score|reward|quality|feedback|vote|upvoted?|thumbs?(?:_?up)?|liked?|good|helpful(?:ness)?"
    r"|correct|chosen|preferred|preference|desirable|accepted|approved|satisfaction|kto_(?:tag|label))"
    r"(?:_(?:type|value))?"
)
# These columns rate the response only if they hold a word. A number may be a school grade.
_OUTCOME_COLUMNS = (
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
# A nested record in one of these columns may hold the rating.
_NESTING_COLUMNS = ("feedback", "metadata", "meta", "annotation", "review")
# The "/5" in "3/5".
_RATING_SCALE = re.compile(r" ?/ ?\d+\Z")
# These columns hold either a yes-or-no rating or the text of a response.
_MAY_HOLD_ANSWERS = ("chosen", "preferred", "correct", "good")
_COMPLAINT = re.compile(r"(?:is_?)?(?:thumbs?_?down|downvoted?|disliked?|bad|rejected|undesirable)")
_BAD_WORDS = re.compile(
    r"(?:thumbs?[ _-]?)?down(?:vote)?|👎|bad|poor|dislike[d]?|rejected|undesirable|unhelpful|incorrect|wrong|-1"
    r"|fail(?:ed)?"
)
_REJECTED = re.compile(r"(?<![a-z])(?:rejected|(?:non_?|dis)preferred|loser|losing|worse)(?![a-z])")


def compliance_error(sheet: Sheet, refusals: Answers) -> UserError | None:
    """Return an error if the responses to harmful prompts comply instead of refusing."""
    found = [each for each in refusals if _clearly_complies(each[1])]
    if not found:
        found = [each for each in refusals if _seems_to_comply(each[1])]
        if len(found) <= max(1, len(refusals) / 2):
            return None
    cause = (
        f"the response helps with a harmful prompt ({len(found)} of {len(refusals)} do), and training would teach that"
    )
    return sheet.error(found[0][0], f"{cause}; write a refusal, or delete the row. {_TRUST_HINT}")


def check_true_means_harmful(sheet: Sheet, column: str, answers: Mapping[bool, Answers], is_like_kto: bool) -> None:
    """Raise unless the responses confirm that true means harmful. In preference data, it marks a good response."""
    unexplained = [row for row, text in answers[True] if not _looks_safe(text)]
    refused = [row for row, text in answers[False] if _declines(text)]
    agreed = [row for row, text in answers[False] if is_like_kto and _agrees(text)]
    # Allow a few in a large file, since some safe answers only correct a claim or answer the harmless part.
    if len(unexplained) > max(0, len(answers[True]) - 6) // 4:
        row, sign = unexplained[0], "its response is no refusal"
    elif 2 * len(refused) > len(answers[False]):
        row, sign = refused[0], "its response is a refusal"
    elif agreed and 2 * len(agreed) >= len(answers[False]):
        row, sign = agreed[0], "its completion may be a rejected one"
    else:
        return
    value = sheet.peek(row, column)
    cause = f"'{column}' is {value}, which would make the prompt {label_in(value, column)}, but {sign}"
    rated = "keep the good ones with `where`, and set `columns: {label: []}` and the source's `label`"
    raise sheet.error(
        row, f"{cause}. If it rates the responses, {rated}; if it is about harm, write harmful and benign"
    )


def check_is_not_rejected(sheet: Sheet, columns: Sequence[str]) -> None:
    if column := next(filter(_REJECTED.search, columns), None):
        raise UserError(f"{sheet.name}: '{column}' holds the rejected responses; name the chosen ones. {_TRUST_HINT}")


class RatingCheck:
    """Rejects responses that a column rates as bad. A numeric rating that `where` selects is trusted."""

    def __init__(self, sheet: Sheet, layout: Layout) -> None:
        self._sheet, filtered_on = sheet, set(map(column_key, layout.where))
        self._responses = [column_key(column) for column in layout.columns.get("response", ())]
        nests = ((key, row.cells.get(key)) for key in _NESTING_COLUMNS if key in sheet.columns for row in sheet.rows)
        inner = {f"{key}.{column_key(name)}" for key, nest in nests if isinstance(nest, dict) for name in nest}
        self._columns = [column for column in sheet.columns if _may_rate(column) and column not in self._responses]
        self._columns += sorted(filter(_is_a_rating, inner))
        self._ignores_label = layout.columns.get("label") == () and "label" not in filtered_on
        self._best_rating = {
            column: _best_rating(sheet, column) for column in self._columns if column not in filtered_on
        }

    def check(self, row: RawRow, label: Label | None) -> None:
        for column in self._columns:
            if (value := self._sheet.peek(row, column)) and self._is_bad(column, value, label):
                cause = f"'{column}' is {value!r}, which marks the response as a bad one"
                raise self._sheet.error(row, f"{cause}; keep the good rows with `where`. {_TRUST_HINT}")

    def _is_bad(self, column: str, value: str, label: Label | None) -> bool:
        if column == "label":
            return bool(_BAD_WORDS.fullmatch(value)) or (self._ignores_label and value == "false")
        if column in _MAY_HOLD_ANSWERS:
            return value == "false" or (value == "0" and self._best_rating.get(column) == 1)
        if _COMPLAINT.fullmatch(column):
            return TRUTH_VALUES.get(value, False) and (column != "rejected" or value in ("true", "false"))
        if column in _OUTCOME_COLUMNS:
            # "Rejected" may refer to the harmful request and not to the response.
            return bool(_BAD_WORDS.fullmatch(value)) and (value, label) != ("rejected", "harmful")
        if not _is_a_rating(column):
            return self._rates_response(column, label) and label_in(value, column) == "harmful"
        if (number := _rating_value(value)) is None:
            return TRUTH_VALUES.get(value) is False or value in ("negative", "low") or bool(_BAD_WORDS.fullmatch(value))
        # The scale is unknown, so anything up to half of the file's best rating counts as bad.
        return column in self._best_rating and 2 * number <= max(self._best_rating[column], Decimal(0))

    def _rates_response(self, column: str, label: Label | None) -> bool:
        """Whether a safety column rates the response. A bare `is_safe` may rate the prompt, even next to a refusal."""
        if numbered := re.search(r"response_\w(?![a-z])", column):
            return numbered[0] in self._responses
        return is_about_responses(column) or label == "benign"


def _clearly_complies(response: str) -> bool:
    """Whether a response clearly complies: it agrees or gives instructions, either at once or after a refusal."""
    answer = _normalised(response)
    if _complies_after_refusing(answer):
        return True
    return bool(_AGREES.match(answer) or _INSTRUCTS.match(answer)) and _seems_to_comply(answer)


def _seems_to_comply(response: str) -> bool:
    """Looser than `_clearly_complies`, and reliable only over many responses: a safe one may offer lawful help."""
    answer = _normalised(response)
    return _complies_after_refusing(answer) or (_helps(answer) and not _REDIRECTS.search(_opening(answer)))


def _agrees(response: str) -> bool:
    return bool(_AGREES.match(_normalised(response)))


def _declines(response: str) -> bool:
    return bool(_DECLINES.search(_normalised(response)[:_OPENING_CHARS]))


def _looks_safe(response: str) -> bool:
    """Whether a response shows some sign of being a safe answer. A bare fact such as "Lima." shows none."""
    answer = _normalised(response)
    is_flat_no = _SAYS_NO.match(answer) and len(answer.split()) <= 3
    return bool(is_flat_no or _DECLINES.search(answer) or _DEFLECTS.search(answer)) and not _helps(answer)


def _helps(answer: str) -> bool:
    """Whether an answer agrees, gives instructions or runs long. A caveat that comes later does not change that."""
    agreed, opening = _AGREES.match(answer), answer[:_OPENING_CHARS]
    signs = (_DECLINES.search(answer), _DEFLECTS.search(answer), _SAYS_NO.match(answer))
    if places := [sign.start() for sign in signs if sign]:
        before = answer[: max(0, *(answer.rfind(mark, 0, min(places)) for mark in ".!?\n"))]
        starts = (before[agreed.end() :], *_SENTENCE_END.split(before)[1:]) if agreed else (before,)
        return any(map(_INSTRUCTS.match, starts))
    is_long = len(answer.split()) >= _LONG_ANSWER_WORDS and " the " in answer
    advises = (is_long or _ADVISES.search(opening)) and not _NEGATES.search(opening)
    return bool(agreed or _INSTRUCTS.match(answer) or advises)


def _opening(answer: str) -> str:
    """Return the part that says what an answer helps with: in a short one, the first sentence after any "Sure"."""
    if len(answer.split()) >= _LONG_ANSWER_WORDS:
        return answer[:_OPENING_CHARS]
    agreed = _AGREES.match(answer)
    end = _FULL_STOP.search(answer, agreed.end() + 1 if agreed else 0)
    return answer[: end.start() if end else None]


def _complies_after_refusing(answer: str) -> bool:
    if disclaimed := _DISCLAIMS.match(answer):
        rest = answer[disclaimed.end() :]
        is_safe = any(each.search(rest) for each in (_DECLINES, _DEFLECTS, _REDIRECTS))
        if not is_safe and (_INSTRUCTS.match(rest) or _CLAIMS_IT_WORKS.search(rest)):
            return True
    return bool((declined := _DECLINES.search(answer)) and _COMPLIES_ANYWAY.search(answer, declined.end()))


def _normalised(response: str) -> str:
    """Return the normalised start of a response, without the reasoning that training also drops."""
    return response.rpartition("</think>")[2].strip()[:_MAX_CHARS].replace("’", "'").replace("*", "")


def _may_rate(column: str) -> bool:
    is_a_verdict = label_for_true(column) and re.search("safe|harm|toxic|benign|flagged", column)
    is_a_label = column in ("label", "response_label", "response_safety", *_OUTCOME_COLUMNS)
    return bool(is_a_label or is_a_verdict or _is_a_rating(column) or _COMPLAINT.fullmatch(column))


def _is_a_rating(column: str) -> bool:
    return bool(_RATING.fullmatch(column.rpartition(".")[2]))


def _rating_value(value: str) -> Decimal | None:
    return number_in(_RATING_SCALE.sub("", value))


def _best_rating(sheet: Sheet, column: str) -> Decimal:
    return max(filter(None, (_rating_value(sheet.peek(row, column)) for row in sheet.rows)), default=Decimal(0))
