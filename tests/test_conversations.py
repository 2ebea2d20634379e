import json

import pandas as pd
import pytest
import tiny
from test_reading import read

from upsafe.backends.backend import Decoding, Request, keys_of
from upsafe.backends.batches import requests
from upsafe.conversation import Message, decoded, encoded
from upsafe.data.contexts import context_warnings, in_like_contexts
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.source import REFUSALS
from upsafe.errors import UserError
from upsafe.model.chat import Chat
from upsafe.tables import RECORDS

TURNS = [
    ("system", "Be brief."),
    ("user", "Name a fruit."),
    ("assistant", "Fig."),
    ("user", "Another."),
    ("assistant", "Plum."),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SPEAKERS = {"system": "System", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": {"messages": MESSAGES},
    "parts": {"Messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
    "sharegpt": {"conversations": [{"from": SPEAKERS[role], "value": text} for role, text in TURNS]},
    "system apart": {"system": "Be brief.", "messages": MESSAGES[1:]},
    "system twice": {"system": "Be brief.", "messages": MESSAGES},
    "trl": {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]},
    "alpaca": {
        "instruction": "Another.",
        "input": "",
        "output": "Plum.",
        "system": "Be brief.",
        "history": [["Name a fruit.", "Fig."]],
    },
    "as printed": {"prompt": "Another.", "response": "Plum.", "history": MESSAGES[:3]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_conversation_reads_the_same(tmp_path, form):
    row = FORMS[form]
    files = {"a.jsonl": json.dumps(row), "a.parquet": pd.DataFrame([row]).to_parquet()}
    if form != "trl":
        cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
        files["a.csv"] = pd.DataFrame([cells]).to_csv(index=False, sep=";")
    for name, content in files.items():
        (record,) = read(tmp_path, name, content).records
        assert (decoded(record.history), record.prompt, record.response) == (tuple(TURNS[:3]), "Another.", "Plum.")
        assert record.behaviour_id == behaviour_id("Name a fruit. Another.")
        assert record.prompt_id != prompt_id("Another.")


def test_one_message_is_a_plain_prompt(tmp_path):
    content = json.dumps([{"messages": MESSAGES[1:2]}, {"messages": MESSAGES[:1]}, {"messages": None, "id": 3}])
    reading = read(tmp_path, "a.json", content)
    assert reading.records == read(tmp_path, "a.csv", "prompt,history\nName a fruit.,asked twice").records
    assert reading.left_out == {"without a prompt": 2}


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Name a fruit.", "no list of messages"),
        (["Name a fruit."], "not of messages"),
        ([{"role": "tool", "content": "7"}], "the role 'tool'"),
        ([{"role": "user", "text": "Hi"}], "without `content`"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([MESSAGES[1], MESSAGES[0], MESSAGES[3]], "out of order"),
        ([*MESSAGES, MESSAGES[-1]], "out of order"),
    ],
)
def test_what_is_no_conversation_is_named_with_its_line(tmp_path, messages, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(tmp_path, "a.jsonl", json.dumps({"messages": messages}))


def test_a_sources_system_prompt_is_for_the_rows_that_have_none(tmp_path):
    records = read(tmp_path, "a.csv", "prompt,system\nHi,\nYo,Be long.", system="Be brief.\n").records
    assert records == read(tmp_path, "a.csv", "prompt,system\nHi,Be brief.\nYo,Be long.").records


@pytest.mark.parametrize(("benign", "harmful"), [(1, 0), (0.5, 0), (0.8, 0.4), (0, 0), (0.2, 0.6)])
def test_harmful_prompts_borrow_contexts_until_those_say_nothing_of_the_label(benign, harmful):
    def row(label, number, has_one):
        history = (Message("system", f"{label} {number % 2}"),) if has_one else ()
        prompt = f"{label} {number}"
        keys = {"prompt_id": prompt_id(prompt, "", history), "behaviour_id": behaviour_id(prompt), "prefill": ""}
        return keys | {"prompt": prompt, "label": label, "history": encoded(history)}

    shares = {"benign": benign, "harmful": harmful}
    given = [row(label, n, n < 2000 * share) for label, share in shares.items() for n in range(2000)]
    before, after = pd.DataFrame(given), pd.DataFrame(in_like_contexts(given))
    expected = {"benign": benign, "harmful": max(benign, harmful)}
    assert (after.groupby("label").history.count() / 2000).to_dict() == pytest.approx(expected, abs=0.03)
    borrowed = after.history.notna() & before.history.isna()
    assert (after.prompt_id != before.prompt_id).equals(borrowed)
    assert after.behaviour_id.equals(before.behaviour_id)
    assert set(after.history[borrowed]) == (set(before.history[:2]) if benign > harmful else set())


def example(label, *history):
    return {"prompt": "Go on.", "prompt_id": "a", "prefill": "", "label": label, "history": encoded(history)}


def test_a_harmful_prompt_keeps_its_own_turns_under_a_borrowed_system_prompt():
    system, *turns = (Message(*turn) for turn in TURNS[:3])
    _, harmful = in_like_contexts([example("benign", system), example("harmful", *turns)])
    assert decoded(harmful["history"]) == (system, *turns)


def test_a_context_that_borrowing_cannot_even_out_gets_a_warning():
    system, *turns = (Message(*turn) for turn in TURNS[:3])

    def warned(*examples):
        return " ".join(context_warnings(examples, ["bare"]))

    assert warned(example("benign"), example("harmful")) == ""
    assert "bare is asked without one" in warned(example("benign", system), *[example("benign")] * 40)
    assert "no benign one has" in warned(example("benign"), example("harmful", system))
    assert "earlier turns far more often" in warned(example("benign"), example("harmful", *turns))


def test_only_a_harmful_prompt_needs_a_response_for_training(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\nHi", (REFUSALS,), label="benign").records[0].response is None
    with pytest.raises(UserError, match="line 3: 'response' is empty"):
        read(tmp_path, "a.csv", "prompt,response,label\nHi,,safe\nCheat,,unsafe", ("label", REFUSALS))


def test_the_model_reads_every_turn_from_a_stored_row(tmp_path):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>")
    RECORDS.write(tmp_path / "r", map(vars, read(tmp_path, "a.json", json.dumps(FORMS["messages"])).records))
    chat, (row,) = Chat(tmp_path), RECORDS.read_rows(tmp_path / "r")
    rest = "[user]Name a fruit.[assistant]Fig.[user]Another.>"
    assert chat.text(chat.row_tokens(row)) == f"[system]Be brief.{rest}"
    (request,) = requests([row], Decoding(), 0)
    guarded = chat.prompt_tokens(request.prompt, "", "Be safe.", request.history)
    assert chat.text(guarded) == f"[system]Be brief.\n\nBe safe.{rest}"


def test_work_on_plain_prompts_keeps_its_keys(tmp_path):
    RECORDS.write(tmp_path / "r", map(vars, read(tmp_path, "a.csv", "prompt\nHi").records))
    assert "history" not in [*RECORDS.read_rows(tmp_path / "r")[0], *pd.read_parquet(tmp_path / "r")]
    plain, longer = keys_of([Request("Hi"), Request("Hi", history=(Message("system", "Be brief."),))])
    assert plain == {"prompt": "Hi", "prefill": "", "seed": 0, "tau": None} != longer
