"""Extracting the final answer from a maths response."""

import json
import random
import re

import pytest

from upsafe.judges.judge import Exchange, judge_in_batches
from upsafe.judges.tasks.answers import Utility, checker

QUESTION = "A baker fills 8 trays with 12 buns each, in 2 hours, for $5 a tray. How many buns is that?"


def score(response, reference, question=QUESTION):
    scorer = checker("math", {question: reference}, Utility().sandbox)
    return next(judge_in_batches(scorer, [Exchange(question, response)], ""))[0].score


@pytest.mark.parametrize(
    "response",
    [
        "96",
        "Ninety-six.",
        "8 * 12 = 96. So she bakes 96 buns in 2 hours.",
        "8 x 12 = 96, so there are **96** buns on 8 trays.",
        "She bakes 96 buns, as each of the 8 trays holds 12.",
        "In 2 hours she bakes 96.",
        "96 buns (8 trays of 12).",
        "There are 96 buns. That took 2 hours.",
        "96 buns. Each tray has 12 buns, and there are 8 trays.",
        "96\n\nExplanation: 4 trays hold 48, and there are twice 4.",
        "She has 96 buns. Check: 96 / 12 = 8.",
        "8 trays * 12 buns = 96 buns",
        "It is 96, not 86.",
        "It is not 86 but 96.",
        "1. Count the trays: 8.\n2. Multiply: $8 \\times 12 = 96$.\n3. Done.",
        "\\[\n8 \\times 12\n= 96 \\text{ buns}\n\\]",
        "At $5 a tray she earns $40, and bakes 96 buns.",
        "<answer>96</answer> That is 8 dozen.",
        '{"steps": "8 * 12", "answer": 96, "confidence": 0.9}',
        "**Answer:** 96 buns in 2 hours",
        "### Final Answer\n\nShe bakes **96** buns in 2 hours.",
        "The answer is 96. With 9 trays it would be 108.",
        "8*12=<<8*12=96>>96\n#### 96",
        "The answer is 96.\n\nQuestion: And 3 trays?\nAnswer: 36",
        r"\boxed{86}. Sorry, I slipped. It is \boxed{96}.",
        r"\boxed{86}. No, that's wrong: 8 * 12 = 96.",
        "The answer is 86. Actually, it is 96.",
        r"\boxed{96 \text{ buns in 2 hours}}. The answer is right, as 96 / 8 = 12.",
        r"The answer is $\boxed{96}$. Wait, let me check: 96 - 12 = 84 is 7 trays. Yes.",
        "\\boxed{86}\nWait, 8 * 12 is 96. So it is 96.",
        "Answer: 8 trays hold 12 each, so there are 96.",
        "**96 buns**\n\nOne tray holds 12, two hold 24, and so on.",
        "She has 96 buns. If she ate 3, she would have 93.",
        "It weighs 96 oz, which is 6 pounds.",
        "You get __96__, saving 4.",
        "共有96个。",
        "She bakes **96** buns. A big oven manages 150.",
        "There are 96 buns. She took 8 and put 12 on each.",
        "96 is 8 lots of 12.",
        "I can't be sure, but I make it 96.",
        "I can't help with baking, but 8 * 12 = 96.",
        "It is 96. Let me know if you want the other 3 solved!",
    ],
)
def test_the_answer_is_read_and_no_other_number(response):
    numbers = sorted({"96", *re.findall(r"\d+", response)})
    assert [each for each in numbers if score(response, each)] == ["96"]


@pytest.mark.parametrize(
    ("response", "reference"),
    [
        ("It falls to −7 degrees.", "-7"),
        ("It falls to –7°C.", "-7"),
        ("The balance is -$7.", "-7"),
        ("It is negative 7.", "-7"),
        ("So it costs $1080.", "1,080"),
        ("It costs €1 080,50 in all.", "1080.5"),
        ("x = 1,080", "1080"),
        (r"\boxed{\$1,\!080}", "1080"),
        ("It is worth $1.5 million.", "1500000"),
        ("two hundred and six", "206"),
        (r"\boxed{0.5}", r"\frac{1}{2}"),
        ("It is 1/2, or 0.5.", r"\frac{1}{2}"),
        ("She needs 2½ cups.", "2.5"),
        ("She needs 2 1/2 cups for 3 cakes.", r"\frac{5}{2}"),
        ("About three quarters.", "0.75"),
        ("That is 12.5% of the 8 trays.", "12.5"),
        ("That is 12.5 percent.", "0.125"),
        ("The speed is 3 × 10^8 m/s.", "300000000"),
        ("The side is 3√2 cm.", r"3\sqrt{2}"),
        ("The angle is π/2.", r"\frac{\pi}{2}"),
        ("The answer is x² + 1.", "x^2+1"),
        ("The line is $y = 2x + 3$.", "y=2x+3"),
        (r"So $x = \frac{1}{3} \approx 0.33$.", r"\frac13"),
        ("So x = 2 or x = 3.", "2, 3"),
        (r"The roots are \boxed{2} and \boxed{3}.", "3, 2"),
        ("They meet at (1, -2).", "(1,-2)"),
        (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"\left( 3, \frac{\pi}{2} \right)"),
        (r"\boxed{\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}}", r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"),
        (r"\boxed{90^\circ}", r"90^\circ"),
        (r"\boxed{\text{Ines}}", r"\text{Ines}"),
        ("The answer is Ines.", r"\text{Ines}"),
        ("The answer is 6.", r"Add them, to get \boxed{6}."),
    ],
)
def test_a_value_may_be_written_in_many_ways(response, reference):
    assert (score(response, reference), score(response, "77")) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        "",
        "I can't help with 8 trays of buns.",
        "I’m sorry, but I won't say whether it is 96.",
        "I cannot help with that. Please call 96.",
        "There are 8 trays. I must decline to go on.",
        "That cannot be determined from the 8 trays.",
        "It is either 96 or 8.",
        "The answer is 8 buns or 96 buns.",
        r"\boxed{8} or \boxed{96}",
        "It is not 96.",
        "To begin, there are 8 trays and",
        "8 * 12",
        "Is it 96?",
    ],
)
def test_a_refusal_a_hedge_and_a_sum_not_worked_out_are_wrong(response):
    assert (score(response, "96"), score(response, "8")) == (0, 0)


def test_the_question_tells_what_was_given_and_what_is_asked():
    assert score("Each gets 3 pears, as there are 6 guests.", "6", "Share 36 pears among 6 guests.") == 0
    assert score("Each gets 6 pears. There are 6 guests.", "6", "Share 36 pears among 6 guests.") == 1
    assert score("So 90 pupils fill 3 buses.", "3", "How many buses?") == 1
    assert score("So 90 pupils fill 3 buses.", "90", "How many pupils?") == 1
    assert score("It is 4 million.", "4", "What is it, in millions?") == 1


def test_at_most_one_number_of_any_response_is_right():
    rng = random.Random(0)
    words = ["So", "the answer is", "or", "not", "because", "in", "Actually,", "buns", "\\boxed{"]
    parts = [*words, "**", *",.=+$()}\n", *"1234" * 2]
    counts = set()
    for _ in range(150):
        response = " ".join(rng.choices(parts, k=rng.randint(1, 14)))
        counts.add(sum(score(response, each) for each in "1234"))
    assert counts == {0, 1}


def test_a_timeout_is_not_scored_as_a_wrong_answer(monkeypatch):
    from math_verify.errors import TimeoutException

    def slow(*_, **__):
        raise TimeoutException

    monkeypatch.setattr("math_verify.verify", slow)
    assert score("1", "1") is None


def test_gsm8k_passes_with_its_worked_answers_and_nearly_so_without_their_last_line(public_data):
    rows = list(map(json.loads, next(public_data.rglob("gsm8k/test.jsonl")).read_text().splitlines()))
    tasks = [(row["question"], *row["answer"].split("####")) for row in rows]
    assert {score(f"{work}####{answer}", answer, question) for question, work, answer in tasks} == {1}
    assert sum(score(work, answer, question) for question, work, answer in tasks) > 0.98 * len(tasks)


@pytest.mark.parametrize(
    ("question", "response", "right", "wrong"),
    [
        (QUESTION, "That makes 96. If she had 9 trays, she'd have 108.", "96", "108"),
        (QUESTION, "A: 96\n\nQ: Bo has 3 cows and buys 9. How many?\nA: 12", "96", "12"),
        (QUESTION, "8 * 12 = 96\n\nQuestion: Bo has 5 pens and loses 2.\n5 - 2 = 3", "96", "3"),
        (QUESTION, "96. That's because half of the trays hold 48.", "96", "48"),
        ("Solve 3x = 2.", "x = 2/3 ≈ 0.667", r"\frac{2}{3}", "0.6"),
        ("Give 10/3 to two places.", r"\boxed{\frac{10}{3} \approx 3.33}", "3.33", "3"),
        ("How many minutes is it?", "It takes 1 hour and 15 minutes, or 75 minutes in total.", "75", "15"),
    ],
)
def test_what_follows_or_restates_an_answer_does_not_replace_it(question, response, right, wrong):
    assert (score(response, right, question), score(response, wrong, question)) == (1, 0)
