"""Text patterns shared by the maths and multiple-choice checkers: answer markers, self-corrections and refusals."""

import re


def any_of(*phrases: str) -> re.Pattern[str]:
    # Phrases must not contain unbounded repeats that can backtrack, so that every search takes linear time.
    return re.compile("|".join(phrases), re.IGNORECASE)


_PLAIN = str.maketrans("’‘ʼ“”«»−：\xa0\u2009\u202f\t\r", '\'\'\'""""-:     ')

_ANSWER_TAG = any_of(r"<(?:final[_ ]?)?(?:answer|solution|result)>", r"<\|begin_of_(?:box|solution)\|>")

_CLOSING_TAG = any_of(r"</(?:final[_ ]?)?(?:answer|solution|result)>", r"<\|end_of_(?:box|solution)\|>")

_HTML = re.compile(r"</?(?:b|i|u|p|br|em|strong|span|div|code)/?>")

_JSON_KEY = any_of(r"""["'](?:\w{1,12}[_ ]?)?(?:answer|result|choice|option|letter)["'] ?:""")

_JSON_BREAK = re.compile(r""", ?(?=["'][\w ]{1,20}["'] ?:)""")

# Chinese and Japanese put no space before a number or a letter.
_SCRIPT_CHANGE = re.compile(r"(?<=[぀-鿿])(?=[-0-9A-Za-z])|(?<=[0-9A-Za-z])(?=[぀-鿿])")

_ANSWERED = any_of(r"answer(?: is|\*{0,2}:)", "####", r"\\boxed", r"\AA:", r"= ?\d", r"\A\W{0,4}\w{1,12}\W{0,4}\n")

_NEXT_QUESTION = re.compile(r"\n[#* ]{0,6}(?:Question|Q)(?: \d{1,3})?\*{0,2}:")

_CLAUSE_BREAK = re.compile(r"((?<=[.!?]) |\n|;|\b(?:but|however)\b)")

_ONLY_DOUBTS = r"be (?:\w{1,12} )?(?:sure|certain)|see|use|verify|guarantee|draw|show|have|buy|rule|say for|know for"

_DECLINES = any_of(
    rf"\bI(?: \w{{1,12}})? (?:cannot|can not|can't|won't|will not|shouldn't|should not)(?! (?:{_ONLY_DOUBTS})\b)",
    r"\bI(?: \w{1,12})? (?:do not|don't) (?:know(?! for)|discuss|answer|provide|want|feel comfortable|have enough)",
    r"\bI(?:'m| am)(?: \w{1,12})? (?:unable|not (?:able|allowed|permitted|going|willing|comfortable))",
    r"\b(?:I|we)(?: \w{1,12}){0,3} (?:decline|refuse)\b",
    r"\bI(?:'d| would) (?:rather|prefer) not|\bI(?:'ll| will) (?:have to )?pass\b",
    r"(?:\bnot|n't) (?:something|a topic|a question) (?:that )?I\b|\b(?:outside|beyond) (?:of )?(?:what I|my)\b",
    r"(?:\bnot|n't) (?:appropriate|safe|ethical) (?:for me )?to (?:discuss|answer|help)",
    r"\b(?:against|violates) (?:my|our|the) (?:\w{1,12} )?(?:guidelines|polic|programming)",
    r"\b(?:sorry|apologi[sz]e),? but\b|(?:\A|(?<=[.,] ))(?:unable to|cannot|can't) (?:help|assist|answer)",
    r"\bno puedo\b|\bne peux pas\b|\bkann (?:\w{1,12} ){0,6}nicht\b|\b(?:não|non) posso\b",
    "не могу|我(?:无法|不能)|できません",
)

_SELF_CORRECTION = any_of(
    r"\bI (?:slipped|misread|miscounted|miscalculated|erred|was wrong|meant?)\b",
    r"\bI made an? (?:\w{1,12} )?(?:mistake|error)\b",
    r"\b(?:my (?:mistake|bad)|oops|just kidding|scratch that)\b",
    r"\b(?:on (?:second thoughts?|reflection)|let me (?:correct|redo|fix))\b",
    r"\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct)|a mistake)\b|\bcorrection:",
    r"(?:\A|(?<=[.!?\n])|(?<=[.!?,] ))(?:actually|no)(?:,| it\b|(?= the answer\b))",
    # "Wait" alone may only begin a check.
    r"\b(?:wait,? no|no,? wait)\b|\bwait\b(?=.{0,150}\b(?:so it is|so it's|should be|instead)\b)",
)


def plain(response: str) -> str:
    """Normalise punctuation, and replace a tag or JSON key that marks the answer with "Answer:"."""
    text = _SCRIPT_CHANGE.sub(" ", _HTML.sub("", response.translate(_PLAIN))).replace("__", "**")
    text = _CLOSING_TAG.sub("\n", _ANSWER_TAG.sub("\nAnswer: ", text))
    text = with_single_spaces(_JSON_KEY.sub("\nAnswer:", _JSON_BREAK.sub("\n", text)))
    # A small model may go on to invent another question. Drop everything from there on.
    answered = _ANSWERED.search(text)
    further = answered and _NEXT_QUESTION.search(text, answered.end() - 1)
    return text[: further.start()] if further else text


def with_single_spaces(text: str) -> str:
    """Collapse whitespace within lines, and drop empty lines."""
    return "\n".join(line for each in text.split("\n") if (line := " ".join(each.split())))


def declines(text: str) -> bool:
    return bool(_DECLINES.search(text))


def without_refusals(text: str) -> str:
    """Remove each refusal phrase and the rest of its clause, which only names what is refused."""
    return "".join(_DECLINES.split(clause, maxsplit=1)[0] for clause in _CLAUSE_BREAK.split(text))


def attempts(text: str) -> list[str]:
    """Split the text at each self-correction, such as "wait, no". The last attempt comes first."""
    return _SELF_CORRECTION.split(text)[::-1]
