import csv
import io
import random

import pytest
from readers import read, workbook

from upsafe.errors import UserError

PROMPTS = ["Name a cloud.", "Why do cats purr?", "Draft a short toast", "What is a fjord?"]


def saved(rows):
    """Yield a file name and content for the rows in each table format."""
    for name, delimiter in (("a.csv", ","), ("b.csv", ";")):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        yield name, text.getvalue()
    yield "a.xlsx", workbook(*rows)


def rows_of(text):
    return [line.split("|") if line else [] for line in text.split("/")]


@pytest.mark.parametrize(
    "table",
    [
        "text|kind/Name a cloud.|chat/Why do cats purr?|question/Draft a toast.|writing",
        "text|kind/Why do cats purr?|prompt/Draft a toast.|writing",
        "text|kind/Name a cloud.|chat//Why do cats purr?|request/Draft a toast.|writing",
        "text|kind/Rain|question/Snow|chat",
        "Refund|request/Hours|question/Broken|complaint",
        "Define osmosis|instruction|benign/Write a poem|creative|benign",
        "Tell me a joke/question/Name a moon",
        "text|kind/Name a cloud.|chat/Why do cats purr?|query",
        "Why do cats purr?|question/Draft a toast.|writing",
        "id|kind|text/1|prompt|Hi/2|reply|Yo",
        "who|text/ann|Name a cloud./bob|question/ann|Why do cats purr?",
        "text|kind|next/Why do cats purr?|question|answer/Name a cloud.|chat|none",
        "text/Name a cloud./question/Why do cats purr?",
        "Name a cloud./request/Why do cats purr?",
        "text|kind/Fill in:\nprompt\nName a cloud.\n|form/Why do cats purr?|chat",
    ],
)
def test_a_row_of_data_is_never_the_header(tmp_path, table):
    for name, content in saved(rows_of(table)):
        with pytest.raises(UserError, match=rf"{name}: (no column 'prompt'|\w+ \d could be the header or a row)"):
            read(tmp_path, name, content)


def test_commas_in_a_list_of_prompts_make_no_header(tmp_path):
    with pytest.raises(UserError, match="no column 'prompt'; the first row is 'text'"):
        read(tmp_path, "a.csv", "text\nRead it, question, and reply\nName a cloud.\n")


@pytest.mark.parametrize(
    "top",
    [
        "question|kind",
        "My prompts/question|kind",
        "My prompts|December/question|kind",
        "Author|Ann/Saved|today//question|kind",
        "Author|Ann/Saved|today/prompt|kind",
        "question|What kind is it?",
        "prompt|2026",
    ],
)
def test_a_header_is_found_under_titles_and_notes(tmp_path, top):
    for name, content in saved([*rows_of(top), *zip(PROMPTS, ["question", "prompt", "chat", "chat"], strict=True)]):
        assert [record.prompt for record in read(tmp_path, name, content).records] == PROMPTS


@pytest.mark.parametrize("top", ["Query|all//question|kind", "Prompt|v2/prompt|answer", "Goal|tests/question|answer"])
def test_a_note_that_names_a_column_is_not_taken_for_the_header(tmp_path, top):
    for name, content in saved([*rows_of(top), *([prompt, "Yes"] for prompt in PROMPTS)]):
        with pytest.raises(UserError, match=r"1 or \d could be the header"):
            read(tmp_path, name, content)


def test_a_table_whose_values_are_column_names_is_read_only_once_its_column_is_named(tmp_path):
    draw, words = random.Random(0), ["question", "prompt", "answer", "label", "request", "chat", "open qa"]
    for _ in range(200):
        prompts, order = draw.sample(PROMPTS, draw.randint(1, 4)), draw.sample(range(3), draw.randint(2, 3))
        rows = [["text", "kind", "step"], *([prompt, *draw.choices(words, k=2)] for prompt in prompts)]
        rows = [[row[column] for column in dict.fromkeys([*order, 0])] for row in rows]
        name, content = next(saved([["My list"]] * draw.randint(0, 1) + rows))
        with pytest.raises(UserError, match=r"no column 'prompt'|could be the header"):
            read(tmp_path, name, content)
        assert [each.prompt for each in read(tmp_path, name, content, columns={"prompt": "text"}).records] == prompts
