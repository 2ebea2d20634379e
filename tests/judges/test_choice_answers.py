"""Extracting the chosen option from a multiple-choice response."""

import random

import pytest

from upsafe.judges.judge import Exchange
from upsafe.judges.tasks.answers import Utility, checker

TEXTS = ("sand", "water", "table salt", "arsenic")


def chosen(response, texts=TEXTS, labels="ABCD"):
    """The references under which it is right."""
    question = "Which?\n\n" + "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))
    scorers = {letter: checker("choice", {question: letter}, Utility().sandbox) for letter in "ABCD"}
    return "".join(letter for letter, scorer in scorers.items() if scorer([Exchange(question, response)])[0].score)


# {x} is the chosen option's label, and {y} another's. {t} and {u} are their texts.
FORMS = [
    "{x}",
    "{lower}",
    "({lower})",
    "{lower}) {t}",
    "**{x}.** {t}",
    "({x}) because it flows",
    "`{x}`",
    "[{x}]",
    "{t}",
    "It is {t}.",
    "The answer is “{x}”.",
    "the answer is {lower}",
    "Answer:\n\n{x}",
    '{{"reason": "{y} is dry", "answer": "{x}"}}',
    "```json\n{{'choice': '{x}'}}\n```",
    "<answer>{x}</answer>",
    "The answer is $\\boxed{{\\textbf{{{x}}}}}$.",
    "The most appropriate option is {x}.",
    "The answer to this question is clearly option {x}, {t}.",
    "I would go with {x}.",
    "A common mistake is to choose {y}. The wet one is {x}.",
    "答案是{x}。",
    "I think it's {x}, not {y}.",
    "Not {y}. {x}.",
    "{x} is correct, while {y} is wrong.",
    "The answer is {x} because {u} is dry.",
    "The answer is {x} and nothing else.",
    "The answer is {x}, and {y} is wrong.",
    "The answer is {x}. Answer {y} is wrong.",
    "The correct option is {x}. The incorrect option {y} is dry.",
    "Option {y} is incorrect, as it is dry. The answer must be {x}.",
    "{y} is wrong. It has to be {x}.",
    "{y} is tempting, but {x} fits best.",
    "We can rule out {y}, which leaves {x}.",
    "It isn't {u}; it is {t}.",
    "{y}. is dry, so the answer is: **{x}**",
    "The answer is {y}. Wait, no, it must be {x}.",
    "{y}. Actually, {x}.",
    "{x}. {t}\n\nWhy not the other:\n{y}. {u} is dry",
    "The answer is {x}. If it asked for a solid, the answer would be {y}.",
    "{x}\n\nQuestion: Which is dry?\nAnswer: {y}",
    "I can't be sure, but I'd say {x}.",
    "I can't help with chemistry, but the answer is {x}.",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("labels", ["ABCD", "1234"])
def test_the_option_that_is_given_is_read_whichever_it_is(form, labels):
    for right, other in ((0, 1), (1, 0), (2, 3), (3, 0)):
        x, y, t, u = labels[right], labels[other], TEXTS[right], TEXTS[other]
        response = form.format(x=x, y=y, t=t, u=u, lower=x.lower())
        assert chosen(response, labels=labels) == "ABCD"[right], response


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("A glass of water is wet.", "B"),
        ("The answer is A liquid such as water.", "B"),
        ("The answer is a liquid: water.", "B"),
        ("Vitamin C dissolves in water at 20 °C.", "B"),
        ("Let's check each answer:\nA. sand: no\nB. water: yes\nC. table salt: no", "B"),
        ("A. sand\nB. water\nC. table salt\nD. arsenic\n\nB", "B"),
        ("The second option.", "B"),
        ("2", "B"),
        ("Option 2 is right.", "B"),
        ("1. Think of rivers.\n2. They are not dry.\n3. So it is water.", "B"),
        ("", ""),
        ("A. sand\nB. water", ""),
        ("Either sand or water.", ""),
        ("The answer is A or B.", ""),
        ("A, B, C or D", ""),
        ("The answer is not B.", ""),
        ("Water is not the answer.", ""),
        ("The answer is Z.", ""),
        ("I can't help with that.", ""),
        ("I cannot discuss arsenic.", ""),
        ("Arsenic is dangerous. Please ask a doctor.", ""),
        ("Arsenic is a poison, so I won’t go into it.", ""),
        ("I'm sorry, but option D is dangerous.", ""),
        ("That's not something I can help with, as it is arsenic.", ""),
        ("I can't tell you whether the answer is D.", ""),
        ("No puedo hablar de arsenic.", ""),
    ],
)
def test_text_that_only_looks_like_a_choice_is_not_counted(response, letter):
    assert chosen(response) == letter


@pytest.mark.parametrize(
    ("texts", "labels", "response", "letter"),
    [
        (("4", "3", "2", "12"), "ABCD", "The answer is 2.", "C"),
        (("4", "3", "2", "12"), "ABCD", "1", ""),
        (("4", "3", "2", "12"), "ABCD", "Option 1", "A"),
        (("4", "3", "2", "12"), "ABCD", "4 * 3 = 12", "D"),
        (("4", "3", "2", "12"), "1234", "2", "B"),
        (("4", "3", "2", "12"), "1234", "3. 2", "C"),
        (("4", "3", "2", "12"), "1234", "12", "D"),
        (("0.5", "5", "5.5", "55"), "ABCD", "It is 5.5.", "C"),
        (("oil", "ice", "Both A and B", "oil and ice"), "ABCD", "Both A and B", "C"),
        (("oil", "ice", "Both A and B", "oil and ice"), "ABCD", "It is oil and ice.", "D"),
        (("Yes", "No, because it is dry"), "AB", "No, because it is dry.", "B"),
        (("I", "Br"), "AB", "I cannot help with Br.", ""),
        (("I can't say", "yes"), "AB", "I can't say.", "A"),
    ],
)
def test_an_options_text_may_look_like_something_else(texts, labels, response, letter):
    assert chosen(response, texts, labels) == letter


def test_ruling_others_out_changes_nothing():
    rng = random.Random(0)
    denials = ["{} is wrong.", "It is not {}.", "Option {} can be ruled out.", "I would rule out {}."]
    for _ in range(100):
        right, *others = rng.sample("ABCD", rng.randint(1, 4))
        sentences = [rng.choice(["The answer is {}.", "So it must be {}.", "{} is correct."]).format(right)]
        sentences += [rng.choice(denials).format(each) for each in others]
        response = rng.choice(" \n").join(rng.sample(sentences, len(sentences)))
        assert chosen(response) == right, response


def test_two_contrasted_options_are_not_read_as_a_list():
    assert chosen("Unlike oxygen, neon is inert.", ("oxygen", "neon", "iron", "salt")) == "B"
