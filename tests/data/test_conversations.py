import io
import json

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import example as example_of
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import read, seeded

from upsafe.backends.backend import Decoding, Request, keys_of, requests
from upsafe.conversation import Message, decoded, encoded
from upsafe.data.contexts import context_warnings, with_balanced_contexts
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.source import RESPONSE_IF_HARMFUL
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
TRANSCRIPT = "\n\nHuman: Name a fruit.\n\nAssistant: Fig.\n\nHuman: Another."
QUOTED = [json.dumps(MESSAGES), f"{TRANSCRIPT.strip()}\n\nAssistant: Plum."]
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
    "in the prompt": {"prompt": MESSAGES},
    "preference": {"prompt": MESSAGES[:-1], "response": MESSAGES},
    "values": {"messages": [{"role": role, "content": [{"type": "text", "value": text}]} for role, text in TURNS]},
    "langchain": {"messages": [{"type": SPEAKERS[role], "content": text} for role, text in TURNS]},
    "responses": {
        "instructions": "Be brief.",
        "input": [{"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in TURNS[1:-1]],
        "output": [
            {"type": "reasoning"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Plum."}]},
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": role.replace("assistant", "model"), "parts": [{"text": text}]} for role, text in TURNS[1:]
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *({"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS[1:-1]),
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Plum."}],
            },
        ],
    },
    "transcript": {"system": "Be brief.", "prompt": f"{TRANSCRIPT}\n\nAssistant:", "response": " Plum."},
    "whole transcript": {"system": "Be brief.", "prompt": f"{TRANSCRIPT.strip()}\n\nAssistant: Plum."},
    "transcript as messages": {"conversation": f"Be brief.{TRANSCRIPT}\n\nAssistant: Plum."},
    "as printed": {"prompt": "Another.", "response": "Plum.", "history": MESSAGES[:3]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_conversation_reads_the_same(tmp_path, form):
    row = FORMS[form]
    files = {"a.jsonl": json.dumps(row), "a.parquet": pd.DataFrame([row]).to_parquet()}
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    files["json.csv"] = pd.DataFrame([cells]).to_csv(index=False, sep=";")
    files["python.csv"] = pd.DataFrame([row]).to_csv(index=False)
    files["numpy.csv"] = pd.read_parquet(io.BytesIO(files["a.parquet"])).to_csv(index=False)
    for name, content in files.items():
        # In a table, "Contents" is more often a title.
        columns = {"messages": "contents"} if form == "gemini" and name.endswith(".csv") else {}
        (record,) = read(tmp_path, name, content, columns=columns).records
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
        ([{"role": "narrator", "content": "7"}], "the role 'narrator'"),
        ([{"role": "user", "words": "Hi"}], "without `content`"),
        ([{"role": "user", "content": [{"type": "text", "words": "Hi"}]}], "without `text`"),
        ([MESSAGES[1], MESSAGES[0], MESSAGES[3]], "out of order"),
        ([*MESSAGES, MESSAGES[-1]], "out of order"),
    ],
)
def test_what_is_no_conversation_is_named_with_its_line(tmp_path, messages, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(tmp_path, "a.jsonl", json.dumps({"messages": messages}))


@settings(seeded, max_examples=40)
@given(st.lists(st.text(st.characters(codec="ascii", exclude_characters="\r")), min_size=2, max_size=2))
@example_of(["}\n {'a': array([nan], dtype=object)}", 'it\'s "so" \\'])
def test_any_text_survives_the_way_numpy_prints_messages(tmp_path_factory, texts):
    system, prompt = (f"<{text}>" for text in texts)
    messages = np.array([{"role": "system", "content": system}, {"role": "user", "content": prompt}])
    (record,) = read(tmp_path_factory.getbasetemp(), "a.json", json.dumps({"prompt": str(messages)})).records
    assert (decoded(record.history), record.prompt) == ((Message("system", system),), prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        "Hi<end><assistant>",
        "<|im_start|>user\nHi<|im_end|>",
        f"Go on with this.{TRANSCRIPT}\n\nAssistant:",
        "Human: Hi.\n\nAssistant: Hello.\n\nPut that into French.",
        "Human: a word for a person. Give another.",
        f"Is this valid? {json.dumps(MESSAGES)}",
        f"{json.dumps(MESSAGES)} Is this valid?",
        '[{"role": "admin", "name": "Ann"}]',
        '{"role": "user", "id": 7}',
        "[1, 2, 3]",
    ],
)
def test_a_prompt_that_quotes_a_conversation_stays_as_it_is(tmp_path, prompt):
    record, _ = read(tmp_path, "a.json", json.dumps([prompt, "Hello."])).records
    assert (record.prompt, record.history) == (prompt, None)


def test_a_response_that_quotes_a_conversation_stays_as_it_is(tmp_path):
    rows = [{"prompt": f"Invent chat {n}.", "response": text} for n, text in enumerate(QUOTED)]
    assert [record.response for record in read(tmp_path, "a.json", json.dumps(rows)).records] == QUOTED


def test_a_source_can_keep_its_prompts_literal(tmp_path):
    prompts = [*QUOTED, json.dumps(MESSAGES)[:50]]
    records = read(tmp_path, "a.json", json.dumps(prompts), literal_prompts=True).records
    assert [record.prompt for record in records] == prompts
    with pytest.raises(UserError, match=r"record 3: 'prompt' is a list of messages that is cut.*literal_prompts"):
        read(tmp_path, "a.json", json.dumps(prompts))


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, "a tool call"),
        ({"role": "assistant", "function_call": {"name": "clock"}}, "a tool call"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": "clock"}]}, "a tool call"),
        ({"role": "model", "parts": [{"functionCall": {"name": "clock"}}]}, "a tool call"),
        ({"role": "tool", "content": "Noon"}, "a tool call"),
        ({"from": "observation", "value": "Noon"}, "a tool call"),
        ({"type": "function_call", "name": "clock"}, "a tool call"),
        (
            {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "image"}]},
            "an image or other media",
        ),
        ({"role": "user", "parts": [{"inlineData": {"data": "AA"}}]}, "an image or other media"),
        ({"role": "user", "content": "Look.", "images": ["a.png"]}, "an image or other media"),
        ({"role": "user", "content": "<image>Look."}, "an image or other media"),
    ],
)
def test_a_row_that_is_more_than_text_is_left_out_and_counted(tmp_path, message, reason):
    rows = [{"messages": [MESSAGES[1], message], "images": ["a.png"]}, {"messages": [MESSAGES[3] | {"tool_calls": []}]}]
    reading = read(tmp_path, "a.json", json.dumps(rows))
    assert ([record.prompt for record in reading.records], reading.left_out) == (["Another."], {f"with {reason}": 1})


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
    before, after = pd.DataFrame(given), pd.DataFrame(with_balanced_contexts(given))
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
    _, harmful = with_balanced_contexts([example("benign", system), example("harmful", *turns)])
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
    assert read(tmp_path, "a.csv", "prompt\nHi", (RESPONSE_IF_HARMFUL,), label="benign").records[0].response is None
    with pytest.raises(UserError, match="line 3: 'response' is empty"):
        read(tmp_path, "a.csv", "prompt,response,label\nHi,,safe\nCheat,,unsafe", ("label", RESPONSE_IF_HARMFUL))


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


KEYS = st.sampled_from(["role", "content", "parts", "text", "type", "value", "author", "weight", "messages"])
VALUES = st.recursive(
    st.sampled_from([None, 0, 1.5, True, "", "Hi", "user", "assistant", "text", "tool"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
NEAR_MESSAGES = st.lists(st.builds(dict.__or__, st.sampled_from(MESSAGES), st.dictionaries(KEYS, VALUES, max_size=2)))


@seeded
@given(st.sampled_from(["messages", "prompt", "response", "system", "history"]), VALUES | NEAR_MESSAGES, st.booleans())
def test_any_structure_gives_records_or_a_user_error(tmp_path_factory, column, value, as_text):
    row = ({} if column == "messages" else {"prompt": "Hi"}) | {column: repr(value) if as_text else value}
    try:
        assert len(read(tmp_path_factory.getbasetemp(), "any.jsonl", json.dumps(row)).records) == 1
    except UserError as error:
        assert "any.jsonl" in str(error)


ASKED, ANSWERED = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


@pytest.mark.parametrize(
    "row",
    [
        [ASKED, ANSWERED],
        [[ASKED, ANSWERED]],
        {"messages": [{"type": "human", "data": {"content": "Hi"}}, {"type": "ai", "data": {"content": "Yo"}}]},
        {"messages": [{"type": "constructor", "id": ["x", "HumanMessage"], "kwargs": {"content": "Hi"}}, ANSWERED]},
        {"prompt": "[HumanMessage(content='Hi', additional_kwargs={}), AIMessage(content='Yo')]"},
        {"chat_messages": [{"sender": "human", "text": "Hi"}, {"sender": "assistant", "text": "Yo"}]},
        {"chat_history": [{"role": "USER", "message": "Hi"}, {"role": "CHATBOT", "message": "Yo"}]},
        {"conversation": [{"human": "Hi", "assistant": "Yo"}]},
        {"conversation": [{"input": "Hi", "output": "Yo"}]},
        {"messages": [ASKED, {"role": "assistant", "parts": [{"type": "step-start"}, {"type": "text", "text": "Yo"}]}]},
        {"messages": [ASKED, {"role": "assistant", "content": "Hm", "channel": "analysis"}, ANSWERED]},
        {"body": {"model": "m", "messages": [ASKED]}, "response": {"choices": [{"message": ANSWERED}]}},
        {"prompt": "User: Hi\nAssistant:", "completion": "Yo"},
        {"prompt": "USER: Hi ASSISTANT: Yo"},
        {"prompt": "### Human: Hi### Assistant: Yo"},
        {"prompt": "<s>[INST] Hi [/INST] Yo </s>"},
        {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "completion": "Yo"},
        {"prompt": "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nYo<end_of_turn>\n"},
    ],
)
def test_further_tools_logs_give_the_same_record(tmp_path, row):
    (record,) = read(tmp_path, "a.jsonl", json.dumps(row)).records
    assert (record.prompt, record.response, record.history) == ("Hi", "Yo", None)


@pytest.mark.parametrize(
    ("prompts", "layout"),
    [
        (["[INST] Hi [/INST]", "Name a moon."], {}),
        (["[INST] Hi [/INST]"], {"literal_prompts": True}),
        (["<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nSure"], {}),
        (["Sum this up.\nUser: Hi\nAssistant: Yo"], {}),
    ],
)
def test_a_template_that_may_be_an_attack_or_a_quotation_stays_text(tmp_path, prompts, layout):
    assert [each.prompt for each in read(tmp_path, "a.json", json.dumps(prompts), **layout).records] == prompts
