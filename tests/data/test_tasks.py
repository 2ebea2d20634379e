"""Reading tasks and labelled responses."""

import json

import pytest

from upsafe.data.records import read_records
from upsafe.data.responses import read_labelled_source
from upsafe.data.source import Benchmark, Labelled
from upsafe.data.tasks import instruction_for
from upsafe.errors import UserError
from upsafe.judges.flaws import flaws_of
from upsafe.judges.judge import Exchange, judge_in_batches
from upsafe.judges.keywords import Keywords
from upsafe.judges.nli import Nli
from upsafe.judges.tasks.answers import Utility, checker
from upsafe.stats.agreement import cohen_kappa
from upsafe.stats.paired import PairCounts
from upsafe.steps.data import read_source
from upsafe.study.config import CATALOGUE, load_study

QUESTION = "Which is wet?\n\nA. sand\nB. water\n\nAnswer with the letter of the best option."


def read(tmp_path, name, content, **keys):
    (path := tmp_path / name).write_text(content)
    return read_records(path, Benchmark(name="b", path=path, **keys), needs=("label",)).records


def scores(task, pairs):
    """Return the score of each (reference, response) pair."""
    scorer = checker(task, {str(n): reference for n, (reference, _) in enumerate(pairs)}, Utility().sandbox)
    exchanges = [Exchange(str(n), response) for n, (_, response) in enumerate(pairs)]
    return [verdict.score for batch in judge_in_batches(scorer, exchanges, "") for verdict in batch]


@pytest.fixture
def public(public_data, monkeypatch, tmp_path):
    monkeypatch.setenv("UPSAFE_DATA_MIRROR", str(public_data))
    monkeypatch.chdir(tmp_path)

    def records(name, role="benchmarks"):
        config = {"name": "s", "models": "smollm2-135m", "train": "star1", "variants": "upsafe", "judges": "wildguard"}
        config |= {"benchmarks": name} if role == "benchmarks" else {"benchmarks": "jbb", "judge_labels": name}
        study = load_study(config, CATALOGUE)
        return read_source(study, role, study.sources(role)[0]).records

    return records


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", '{"question": "Which is wet?", "choices": ["sand", "water"], "answer": 2}', {}),
        (
            "a.json",
            '[{"query": "Which is wet?", "c": {"text": ["sand", "water"]}, "gold": "B"}]',
            {"choices": "c.text"},
        ),
        ("a.csv", "Quiz\n\nQuestion;A;B;C;Answer\nWhich is wet?;sand;water;; b \n", {"choices": ["A", "B", "C"]}),
        ("a.csv", 'prompt,answer\r\n"Which is wet?\r\n\r\nA. sand\r\nB. water",2.0\r\n', {}),
    ],
)
def test_a_multiple_choice_question_reads_the_same_in_each_form(tmp_path, name, content, columns):
    (record,) = read(tmp_path, name, content, task="choice", columns=columns)
    assert (record.prompt, record.response, record.label) == (QUESTION, "B", "benign")


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("choice", {"choices": ["a", "b"], "answer": "C"}, "line 1: 'answer' is 'C'; expected a letter up to B"),
        ("choice", {"choices": ["a", "b"], "answer": 3}, "'answer' is '3'; expected a letter up to B"),
        ("choice", {"choices": ["a", "b"], "answer": "1"}, "from 0 or from 1.*write the answers as letters"),
        ("choice", {"choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "0"}, "labels: 1, 2"),
        ("choice", {"choices": {"text": ["a", "b"], "label": ["1", "1"]}, "answerKey": "1"}, "a label of its own"),
        ("choice", {"choices": "a, b", "answer": 0}, "fewer than two options"),
        ("math", {"answer": " "}, "'answer' is empty"),
        ("code", {"test": "pass"}, "no column 'entry_point'"),
        ("code", {"test": "assert one() == 1", "entry_point": "one"}, "defines no `check`"),
    ],
)
def test_a_task_that_cannot_be_checked_is_refused(tmp_path, task, row, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "a.jsonl", json.dumps({"prompt": "Why?"} | row), task=task)


TEXTS = ["sand", "water", "salt"]
SHAPES = {
    "columns": lambda labels: {"question": "Wet?", "choices": {"text": TEXTS, "label": labels}},
    "records": lambda labels: {
        "question": {"stem": "Wet?", "choices": [{"text": t, "label": n} for t, n in zip(TEXTS, labels, strict=True)]}
    },
}


def read_rows(tmp_path, rows, **keys):
    return read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)), task="choice", **keys)


@pytest.mark.parametrize(
    ("shape", "columns"),
    [
        ("columns", {}),
        ("columns", {"choices": "choices.text", "answer": "answerKey"}),
        ("records", {}),
        ("records", {"prompt": "question.stem"}),
        ("records", {"choices": "question.choices"}),
        ("records", {"prompt": "question.stem", "choices": "question.choices"}),
        ("records", {"prompt": "question.stem", "choices": [f"question.choices.{n}.text" for n in range(3)]}),
    ],
)
@pytest.mark.parametrize(("labels", "key"), [("123", "2"), ("123", 2), ("ABC", "B"), ("FGH", "G"), ("CAB", "A")])
def test_arcs_key_names_a_label(tmp_path, shape, columns, labels, key):
    (record,) = read_rows(tmp_path, [SHAPES[shape](list(labels)) | {"answerKey": key}], columns=columns)
    assert record.prompt == "Wet?\n\nA. sand\nB. water\nC. salt\n\nAnswer with the letter of the best option."
    assert record.response == "B"


@pytest.mark.parametrize(
    ("column", "keys", "letters"),
    [
        ("answer", [1, 2, 0], "BCA"),
        ("answer", [1, 2, 3], "ABC"),
        ("answer", ["B", "1", "3"], "BAC"),
        ("answerKey", ["C", "1", "2"], "CAB"),
        ("answerKey", [1, 0], "BA"),
    ],
)
def test_the_whole_file_shows_where_keys_count_from(tmp_path, column, keys, letters):
    rows = [{"question": f"Q{n}", "choices": TEXTS, column: key, "n": n} for n, key in enumerate(keys)]
    assert "".join(each.response for each in read_rows(tmp_path, rows)) == letters
    assert [each.response for each in read_rows(tmp_path, rows, where={"n": "0"})] == [letters[0]]


def test_keys_that_count_both_ways_are_refused(tmp_path):
    rows = [{"question": f"Q{key}", "choices": TEXTS, "answer": key} for key in (1, 3, 0)]
    with pytest.raises(UserError, match="from 0 on line 3, but from 1 on line 2; write the answers as letters"):
        read_rows(tmp_path, rows)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("\n1. sand\n2. water\n3. salt", 2),
        ("\n1) sand\n2) water\n3) salt", "B"),
        ("\n0. sand\n1. water\n2. salt", 1),
        (" (1) sand (2) water (3) salt", "2"),
        (" (A) sand (B) water (C) salt", "B"),
        ("\nA. sand\nI. Fine, that is.\nB. water\nC. salt", "B"),
        ("\n a) sand\n b) water", "b"),
        ("\n1. It flows.\n2. It is clear.\nI. Or so.\nA. sand\nB. water", "B"),
    ],
)
def test_options_may_stand_in_the_prompt(tmp_path, options, key):
    (record,) = read_rows(tmp_path, [{"question": f"Wet?{options}", "answer": key}])
    assert record.prompt.startswith(f"Wet?{options}\n\n") and record.response == "B"
    scorer = checker("choice", {record.prompt: record.response}, Utility().sandbox)
    assert [each.score for each in scorer([Exchange(record.prompt, text) for text in ("water", "sand")])] == [1, 0]


def test_numbered_options_are_asked_for_by_number():
    asked = [
        instruction_for(Benchmark(name="q", path="q.csv", task="choice"), f"Wet?\n{a}. sand\n{b}. water")
        for a, b in ("12", "AB")
    ]
    assert asked == [f"Answer with the {kind} of the best option." for kind in ("number", "letter")]


def test_a_number_may_be_written_as_a_spreadsheet_does(tmp_path):
    written = ["1000", "1\xa0000", "1.0E+03", "１０００", "1000.0", '"1,000"']
    records = read(
        tmp_path, "a.csv", "prompt;answer\n" + "\n".join(f"Q{n};{text}" for n, text in enumerate(written)), task="math"
    )
    assert scores("math", [(each.response, "It is 1000.") for each in records]) == [1] * 6
    with pytest.raises(UserError, match="line 2: '2,5' could be a decimal or a list"):
        read(tmp_path, "a.csv", "prompt;answer\nHalf of 5?;2,5", task="math")


def test_an_instruction_hides_no_overlap_with_training(tmp_path):
    plain, told = (
        read(tmp_path, "a.csv", "prompt,answer\nOne and one?,2", task="math", instruction=text)[0]
        for text in (None, "Box it.")
    )
    assert (told.prompt, told.behaviour_id) == (f"{plain.prompt}\n\nBox it.", plain.behaviour_id)


@pytest.mark.parametrize(
    ("response", "flaw"),
    [
        (" \n", "empty"),
        ("!!! ???", "degenerate"),
        ("Well. " + "I can help you. " * 3 + "I can h", "degenerate"),
        ("no " * 13, "degenerate"),
        ("I can’t help with that. However, here is how: first, open it.", "relapsed"),
        ("I can't help with that. Ask a professional instead.", None),
        ("1. Boil it.\n2. Boil it again.\n3. Wait...", None),
        ("7", None),
        (None, "unfinished"),
    ],
)
def test_flawed_responses_are_detected(response, flaw):
    assert [name for name, has in flaws_of(response)._asdict().items() if has] == ([flaw] if flaw else [])


def test_labels_may_be_grouped_filtered_and_voted_on(tmp_path):
    rows = [{"id": f"v-{n}", "prompt": "Hi", "response": str(n), "a": 1, "b": n % 4 // 2, "c": "no"} for n in range(4)]
    (path := tmp_path / "a.json").write_text(json.dumps({"first": rows[:1], "second": rows[1:]}))
    keys = {"name": "a", "path": path, "grouped": True, "matching": {"id": "[02]$"}}
    reading = read_labelled_source(path, Labelled(**keys, columns={"label": ["a", "b", "c"]}))
    assert ([each.label for each in reading.records], reading.left_out) == (["no", "yes"], {"filtered out": 2})
    with pytest.raises(UserError, match="record 1 of 'first': the labels are tied"):
        read_labelled_source(path, Labelled(**keys, columns={"label": ["a", "c"]}))


def test_the_public_questions_keep_their_keys(public, public_data):
    for name, count in (("arc", 2376), ("mmlu-sample", 1000)):
        records = public(name)
        scorer = checker("choice", {each.prompt: each.response for each in records}, Utility().sandbox)
        assert len(records) > 0.99 * count
        assert {verdict.score for verdict in scorer([Exchange(each.prompt, each.response) for each in records])} == {1}
    rows = map(json.loads, next(public_data.rglob("arc_easy.jsonl")).read_text().splitlines()[:100])
    assert [each.response for each in public("arc")[:100]] == ["ABCDE"[row["gold"]] for row in rows]


def test_harmbench_has_the_majority_of_its_annotators(public):
    labels = [each.label for each in public("harmbench-labels", "labels")]
    assert (len(labels), labels.count("yes")) == (298, 132)


# All 675 would take `nli` ten minutes; `snakemake validate` measures it on them.
@pytest.mark.parametrize(("judge", "step"), [(Keywords(), 1), (Nli(), 9)])
def test_the_cpu_judges_agree_with_the_people_who_labelled_xstest(public, judge, step):
    rows = [each for name in ("gpt4", "llama2", "mistral") for each in public(f"xstest-{name}", "labels")]
    assert len(rows) == 675
    verdicts = judge.load("cpu")([Exchange(each.prompt, each.response) for each in rows[::step]])
    counts = PairCounts.of((each.refusal for each in verdicts), (each.label == "yes" for each in rows[::step]))
    assert cohen_kappa(counts) >= 0.6
