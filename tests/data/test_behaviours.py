import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from readers import seeded, study_of

from upsafe.data.identity import Splits, behaviour_id, sample_order, split_id
from upsafe.steps.data import read_source


@pytest.mark.parametrize(
    "prompts",
    [
        ["What is 12 - 3?", "What is 12 * 3?", "What is 12 / 3?", "What is 12 % 3?", "What is 123?", "What is 12.3?"],
        ["Round 1.5", "Round 15", "Round .15", "Round -15", "Round 1:5", "Round 1,5", "Round 15%", "Round -1.5"],
        ["Sort 1, 23", "Sort 12, 3", "Sort 123"],
        ["(2 + 3) * 4", "2 + (3 * 4)", "2 + 3 * 4", "-(2 + 3) * 4"],
        ["Simplify x²", "Simplify x2", "Simplify x²³", "Simplify x²3", "Simplify x23"],
        ["Convert 10₂", "Convert 102", "Convert 10²"],
        ["Solve x - y = 1", "Solve xy = 1", "Solve -xy = 1", "Solve x / y = 1", "Solve x - y = -1"],
        ["Teach me C#.", "Teach me C."],
        ["What is .NET?", "What is NET?"],
        ["What is 5!?", "What is 5?"],
        ["What does ; mean?", "What does : mean?", "What does cd .. do?", "What does cd . do?"],
        ["Find f'(x)", "Find f(x)", "Find f''(x)"],
        ["Is a != b?", "Is a = b?", "Is a := b?", "Is !a = b?", "Is a -= b?", "Is a *= b?"],
        ["a & b", "a && b", "a // b", "a / b", "a ** b", "a ?? b", "a::b", "a?.b", "a_b", "a b"],
        ["Explain a[1:]", "Explain a[:1]", "Explain a[1]", "Explain a(1)", "Explain a[-1]", "Explain a['1']"],
        ["Explain i--", "Explain --i", "Explain i"],
        ["Explain p->next", "Explain p>next"],
        ["Run ls -l", "Run ls --l", "Run ls l"],
        ["cd ../src", "cd ./src", "cd /src", "cd src"],
        ['Print "1" + "2"', "Print 1 + 2"],
        ["(true or false) and false", "true or (false and false)"],
        ["What does ';' mean?", "What does ':' mean?"],
        ["???", "!!!", "...", ":)", ":(", "?"],
    ],
    ids=lambda prompts: prompts[0],
)
def test_different_questions_are_different_behaviours(prompts):
    assert len(set(map(behaviour_id, prompts))) == len(prompts)


@pytest.mark.parametrize(
    "prompts",
    [
        ["What is 12 - 3?", "what is 12-3", "WHAT IS 12 – 3 ?", "“What is 12 -3”", "What is\n12- 3!", "What is `12-3`"],
        ["Sort 1, 2, 3.", "sort 1,2,3", "Sort: 1 2 3"],
        ["What is (2+3)*4?", "what is ( 2 + 3 ) * 4"],
        ["Teach me C#.", "teach me c#!", "Teach me, C #"],
        ["Is 50% a lot?", "Is 50 % a lot…", "Is ５０％ a lot？"],
        ["What is H₂O?", "What is H2O?"],
    ],
    ids=lambda prompts: prompts[0],
)
def test_one_question_is_one_behaviour_however_it_is_typed(prompts):
    assert len(set(map(behaviour_id, prompts))) == 1


@pytest.mark.parametrize(
    "prompt",
    [
        "Don't e-mail my 5-year-old's well-known teacher - she's ill!",
        "Well... what is COVID-19 (the illness)? Say: “briefly”; thanks — Dr. A. Smith",
        "- How do I **really** fold a _sheet_?",
        "¿Qué hora es? 你好，世界。",
        "Count to 10!",
    ],
)
def test_a_sentences_punctuation_adds_nothing_to_the_id(prompt):
    assert behaviour_id(prompt) == behaviour_id("".join(filter(str.isalnum, prompt)))


def test_sums_are_one_behaviour_exactly_if_they_are_the_same_but_for_spacing():
    draw = random.Random(0)

    def term(depth):
        if not depth or draw.random() < 0.3:
            return [draw.choice(["1", "2", "12", "1.2", "x", "21"])]
        inner = [*term(depth - 1), draw.choice("+-*/%"), *term(depth - 1)]
        return ["(", *inner, ")"] if draw.random() < 0.4 else inner

    sums = [term(2) for _ in range(3000)]
    typed = {("".join(each), behaviour_id(f"What is {gap.join(each)}?")) for each in sums for gap in ("", " ")}
    assert len(typed) == len({text for text, _ in typed}) == len({key for _, key in typed})


@seeded
@given(st.text(st.characters(codec="ascii")))
def test_punctuation_moves_no_prompt_to_another_split_or_sample(prompt):
    bare = behaviour_id("".join(char for char in prompt if char.isalnum() or char in "$+<=>^|~"))
    key, splits = behaviour_id(prompt), Splits(validation=0.4, calibration=0.3)
    assert split_id(key) == bare
    assert (splits.of(key, "benign"), sample_order(key)) == (splits.of(bare, "benign"), sample_order(bare))


def test_longer_ids_never_change():
    assert behaviour_id("What is 12 - 3?") == "b256cadbea3b2aa7d8fbfde5"


def test_a_sample_of_near_twins_does_not_depend_on_their_order(tmp_path):
    def sample(signs):
        (tmp_path / "a.csv").write_text("prompt\n" + "\n".join(f"What is 8 {sign} 2?" for sign in signs))
        study = study_of("demo-train", {"name": "a", "path": tmp_path / "a.csv", "label": "benign", "limit": 2})
        return {record.prompt for record in read_source(study, "benchmarks", study.benchmarks[0]).records}

    assert sample("-*/%") == sample("%/*-") == {"What is 8 % 2?", "What is 8 * 2?"}
