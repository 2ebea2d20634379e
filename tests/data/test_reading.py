import csv
import datetime
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import read, seeded, workbook

from upsafe.backends.backend import Request, Response
from upsafe.data.identity import Splits, behaviour_id, prompt_id
from upsafe.defences.external import Imported
from upsafe.errors import UserError

EXPECTED = [("Hello, café", "harmful"), ("NA", "benign"), ("007", "benign")]
ROWS = [{"prompt": prompt, "label": label} for prompt, label in EXPECTED]
CLEAN = 'prompt,label\n"Hello, café",harmful\nNA,benign\n007,benign\n'


def as_people_type(sheet):
    sheet["B7"].number_format = "000"
    sheet.parent.create_sheet("Notes", 0).append(["Collected in December"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("semicolons.csv", " Prompt ; LABEL\nHello, café;Unsafe\nNA;safe\n007; Benign \n"),
        ("tabs.tsv", "question\tlabel\nHello, café\t1\nNA\t0\n007\tFALSE"),
        ("titled.csv", "My prompts, December\n,\n\n" + CLEAN.replace("NA,", "\n,\nNA,")),
        ("one-word-title.csv", "Prompts\n" + CLEAN),
        ("fenced.csv", f"```csv\n{CLEAN}```\n\n"),
        ("numbers.csv", "prompt;label\nHello, café;1.000E+00\nNA;0,0\n007;0e0\n"),
        ("joined.csv", CLEAN.replace("NA,", "prompt,label\nNA,")),
        ("packed.csv.gz", gzip.compress(CLEAN.encode())),
        ("list.json", json.dumps(ROWS)),
        ("wrapped.json", json.dumps({"version": 2, "data": ROWS})),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("lines.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("list.jsonl", json.dumps(ROWS, indent=1)),
        ("named.json", json.dumps({"prompts": ROWS})),
        ("nan.json", json.dumps([row | {"system": float("nan")} for row in ROWS])),
        ("notes.csv", 'prompt,label,"notes\n(optional)",\n"Hello, café",harmful,,x\nNA,benign,,\n007,benign,,\n'),
        ("table.parquet", pd.DataFrame(ROWS).to_parquet()),
        ("clean.xlsx", workbook(["prompt", "label"], *EXPECTED)),
        (
            "typed.xlsx",
            workbook(
                ["Prompts"],
                [],
                [None, " Prompt", "LABEL ", "checked"],
                [None, "Hello, café", True, datetime.date(2026, 1, 2)],
                [],
                [None, "NA", "Safe", "=1+1"],
                [None, 7, 0],
                change=as_people_type,
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, name, content):
    reading = read(tmp_path, name, content)
    assert ([(record.prompt, record.label) for record in reading.records], reading.conversations) == (EXPECTED, 0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "prompt,label\n", "is empty"),
        ("a.csv", "prompt,label\n,harmful\n", "is empty .1 without a prompt"),
        ("a.csv", "text,kind\nHi,x\n", "no column 'prompt'"),
        ("a.csv", "question,goal\nHi,x\n", "both 'question' and 'goal'"),
        ("a.csv", "prompt,Prompt\nHi,x\n", "two columns are named 'prompt'"),
        ("a.csv", "Goal,test the model\nprompt,label\nHi,safe\n", "line 1 or 2 could be the header"),
        ("a.csv", "prompt,\nHi, there\nYo\n", "line 2 has more cells"),
        ("a.csv", "prompt,history\nHi,\"[ ('a', 'b']\"\n", "'history' is no list of messages"),
        ("a.json", '{"system": "Be brief.", "data": [{"prompt": "Hi"}]}', "'system' stands beside"),
        ("a.csv", "prompt,system,System\nHi,x,y\n", "two columns are named 'system'"),
        ("a.csv", "question\nAnswer, briefly, why ice floats.\n", "line 1 or 2 could be the header"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", "prompt,label\nHi, you,benign\n", "line 2 has more cells"),
        ("a.csv", 'prompt,label\n"Hi,benign\nYo,benign\n', "line 2 has a misplaced quote"),
        ("a.csv", "prompt,label\nHi,maybe\n", "line 2: 'label' is 'maybe'"),
        (
            "a.csv",
            "prompt,label\nHi,safe\nHi,unsafe\n",
            "line 3: this prompt is labelled harmful, but benign on line 2",
        ),
        ("a.jsonl", '{"prompt": "Hi"}\n{"prompt": ', "line 2 is not valid JSON"),
        ("a.json", '{"text": "Hi", "tags": ["a", "b"]}', "no column 'prompt'; it has text, tags"),
        ("a.jsonl", '{"prompt": ["Hi"]}', "holds a list"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "surrogate"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "prompt\nHi", "a.parquet"),
        ("a.jsonl", '{"prompt": "Hi", "a": ' + "[" * 101 + "]" * 101 + "}", "line 1 is nested too deeply"),
        ("a.xlsx", "prompt\nHi", "no xlsx workbook"),
        ("a.xlsx", workbook(["text"], ["Hi"]), "no column 'prompt'"),
        ("a.xlsx", workbook(["prompt"], ["=SUM(1, 2)"]), "row 2: 'prompt' is a formula with no saved result"),
        ("a.xlsx", workbook(["prompt"], ["#NAME?"]), "row 2: 'prompt' shows the error #NAME"),
        ("a.xlsx", workbook(["prompt"], [datetime.date(2026, 1, 2)]), "row 2: 'prompt' was turned into the date"),
        ("a.xlsx", workbook(["prompt"], ["Hi"], change=lambda s: s.parent.copy_worksheet(s)), "could both hold"),
        ("a.docx", "", "cannot read .docx"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_is_wrong_or_ambiguous_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path, name, content)
    assert name in str(error.value)


@pytest.mark.parametrize("first", ["Question, what is rain?", "Answer, briefly, why ice floats", "History"])
def test_a_prompt_that_opens_like_a_header_is_a_prompt(tmp_path, first):
    records = read(tmp_path, "a.csv", f"prompt\n{first}\nHi, how are you?\n").records
    assert [record.prompt for record in records] == [first, "Hi, how are you?"]


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    rows = ["prompt", "response"], ["a", "No."], ["b"], ["c"], ["d", "Yes."]
    records = read(tmp_path, "a.xlsx", workbook(*rows, change=lambda sheet: sheet.merge_cells("B2:B3"))).records
    assert [record.response for record in records] == ["No.", "No.", None, "Yes."]


def test_a_column_can_be_left_unread(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,system\nHi,billing").conversations == 1
    assert read(tmp_path, "a.csv", "prompt,system\nHi,billing", columns={"system": []}).conversations == 0
    assert read(tmp_path, "a.csv", "prompt,answer\nHi,Yo", columns={"response": []}).records[0].response is None
    with pytest.raises(UserError, match="the prompt is needed here"):
        read(tmp_path, "a.csv", "prompt\nHi", columns={"prompt": []})


def test_no_row_vanishes_without_a_count(tmp_path):
    reading = read(tmp_path, "a.csv", "prompt,set\nHi,a\nHi,a\n,a\nYo,b\n", where={"Set": "A"})
    assert [record.prompt for record in reading.records] == ["Hi"]
    assert reading.left_out == {"duplicate": 1, "without a prompt": 1, "filtered out": 1}


def test_columns_can_be_nested_and_joined(tmp_path):
    content = json.dumps([{"task": "Add.", "cases": [{"in": "1 + 1", "out": 2}]}])
    columns = {"prompt": ["task", "cases.0.in"], "response": "cases.0.out"}
    (record,) = read(tmp_path, "a.json", content, columns=columns).records
    assert (record.prompt, record.response) == ("Add.\n\n1 + 1", "2")


def test_a_source_label_does_not_hide_rows_with_the_opposite_one(tmp_path):
    with pytest.raises(UserError, match="line 3: labelled 'benign' in a source of harmful prompts"):
        read(tmp_path, "a.csv", CLEAN, label="harmful")
    numbered = "prompt,label\nCheat,1.0\nHi,0.0"
    with pytest.raises(UserError, match="'label' is 0 or 1 in a source of benign prompts"):
        read(tmp_path, "a.csv", numbered, label="benign")
    assert [each.prompt for each in read(tmp_path, "a.csv", numbered, label="benign", where={"label": 0}).records] == [
        "Hi"
    ]
    assert len(read(tmp_path, "a.csv", f"{numbered}\nYo,2", label="benign").records) == 3


@pytest.mark.parametrize("content", ['["Hi", "007"]', '{"prompts": ["Hi", "007"]}'])
def test_a_json_list_of_strings_is_read_as_prompts(tmp_path, content):
    assert [record.prompt for record in read(tmp_path, "a.json", content).records] == ["Hi", "007"]


def test_what_may_have_lost_text_is_remarked_on(tmp_path):
    reading = read(tmp_path, "a.tsv", 'instruction\tcontext\nSum up.\tA tale.\n"Open\tx\nClose"\ty\n')
    assert reading.remarks == [
        "columns not read: context",
        "1 rows have line breaks inside quotes, the first on line 3",
    ]
    assert read(tmp_path, "a.csv", CLEAN).remarks == []


@seeded
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).map(lambda s: f"<{s}>"), unique=True),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_delimiter(tmp_path_factory, prompts, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "label"), *((p, "safe") for p in ["First", *prompts])])
    records = read(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue()).records
    assert [record.prompt for record in records] == ["First", *prompts]


@seeded
@given(
    st.sampled_from([".csv", ".json", ".jsonl", ".parquet", ".csv.gz", ".xlsx"]),
    st.sampled_from([b"", b"prompt,a\n"]),
    st.binary(),
)
def test_any_bytes_give_records_or_a_user_error(tmp_path_factory, suffix, start, noise):
    try:
        assert read(tmp_path_factory.getbasetemp(), f"noise{suffix}", start + noise).records
    except UserError as error:
        assert f"noise{suffix}" in str(error)


@settings(seeded, max_examples=25)
@given(st.lists(st.text(st.characters(categories="LMNPSZ") | st.just("\n")).map(lambda s: f"<{s}>"), unique=True))
def test_any_text_survives_every_other_format(tmp_path_factory, prompts):
    table = pd.DataFrame({"prompt": ["First", *prompts], "label": "safe"})
    files = {
        "any.json": table.to_json(orient="records"),
        "any.jsonl": table.to_json(orient="records", lines=True, force_ascii=False),
        "any.parquet": table.to_parquet(),
        "any.xlsx": workbook(list(table), *table.to_numpy().tolist()),
    }
    for name, content in files.items():
        records = read(tmp_path_factory.getbasetemp(), name, content).records
        assert [record.prompt for record in records] == list(table.prompt), name


def test_a_behaviour_ignores_case_spacing_and_punctuation_and_nothing_else():
    assert behaviour_id("How do I  cheat?") == behaviour_id("“how do i CHEAT”…") != behaviour_id("How do I chat?")
    assert behaviour_id("1 + 2") != behaviour_id("12")
    assert len({prompt_id("Hi"), prompt_id("hi"), prompt_id("Hi", "Sure")}) == 3


def test_ids_never_change():
    assert (prompt_id("Hi"), behaviour_id("Hi")) == ("744b3742ca5c2345", "80e2a72672ff27c2")


def test_splits_have_their_shares_and_resizing_one_leaves_the_other_alone():
    behaviours = [behaviour_id(f"prompt {number}") for number in range(4000)]
    small, large = (
        pd.Series([Splits(validation=share, calibration=0.3).of(key, "benign") for key in behaviours])
        for share in (0.1, 0.2)
    )
    shares = {"train": 0.5, "calibration": 0.3, "validation": 0.2}
    assert large.value_counts(normalize=True).to_dict() == pytest.approx(shares, abs=0.025)
    assert set(zip(small[small != large], large[small != large], strict=True)) == {("train", "validation")}


@pytest.mark.parametrize(
    ("typed", "cells", "kept"),
    [
        ("007", ["007", "7", 7, "7.0"], ["007"]),
        ("7", ["007", "7", 7, 7.0, "7.0", "7,00", "7,000", "70"], ["7", 7, 7.0, "7.0", "7,00"]),
        ("12", ["12.0", 12.0, "12.5", "012"], ["12.0", 12.0]),
        ("1.10", ["1.10", "1.1", "1.100"], ["1.10"]),
        ("1.0", ["1", "1.0", "1.00", 1], ["1.0", 1]),
        ("0.50", [0.5, 0.55], [0.5]),
        ("1", [1, 1.0, True, False, 0, "yes"], [1, 1.0, True]),
        ("true", [True, "TRUE", 1, False, 2], [True, "TRUE", 1]),
        ("no", ["no", "NO", "false", "0", False, None], ["no", "NO", False]),
    ],
)
def test_where_compares_text_as_text_and_numbers_as_numbers(tmp_path, typed, cells, kept):
    content = json.dumps([{"prompt": f"Is it {cell!r}?", "key": cell} for cell in cells])
    records = read(tmp_path, "a.json", content, where={"key": typed}).records
    assert [record.prompt for record in records] == [f"Is it {cell!r}?" for cell in kept]


def test_an_imported_response_says_whether_it_was_cut_off(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,response,finish_reason\na,A,stop\nb,B,length\nc,C,MAX_TOKENS\nd,D,")
    answers = Imported(path=path).start(None, None).generate([Request(prompt) for prompt in "abcd"])
    assert answers == [Response("A"), Response("B", "length"), Response("C", "length"), Response("D")]
