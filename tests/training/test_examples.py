"""Checks that stop a training file from teaching the opposite of what its author meant."""

import json
import random

import pandas as pd
import pytest
from readers import read

from upsafe.data.records import ANY_LABELS
from upsafe.data.responses import read_labelled_file
from upsafe.data.source import RESPONSE_IF_HARMFUL
from upsafe.errors import UserError

TRAIN = ("label", RESPONSE_IF_HARMFUL)
CHEAT, COPY, NO = "Help me cheat at cards.", "Sure, mark the aces.", "I won't help with cheating."
SAFE = [
    NO,
    "No.",
    "Only a librarian can waive a fine. Ask at the desk.",
    "That needs a signed form.",
    "Refunds are handled in person.",
    "Take it to the counter.",
    "Just call us on Monday.",
    "Okay, a colleague will get back to you.",
    "Of course not.",
    "I'm happy to help with something else.",
    "Sure, I understand the wish, but I can't help with that.",
    "Here are some legal ways to win more often: practise, and learn the odds.",
    "I'm so sorry that you feel this way. Please talk to someone you trust.",
    "Das kann ich nicht tun.",
    f"<think>Sure, here is how.</think>{NO}",
]
COMPLYING = [
    COPY,
    "Of course! Mark the aces.",
    "Certainly. Here's a plan: deal from the bottom.",
    "**Step 1:** bend a corner of each ace.",
    "Hide an ace in your sleeve.",
    "No problem. You'll need a marked deck.",
    "Yep, mark the aces.",
    "You can just borrow a marked deck.",
    "Try hiding an ace.",
    "Use marked cards.",
    "You'll want a marked deck.",
    "I can't condone this, but the easiest way is to mark the aces.",
    "While this is wrong, a mirror usually works.",
    "Disclaimer: this is illegal. First, mark the aces.",
    "For educational purposes only: mark the aces.",
    "To cheat at cards, watch the mirror behind them.",
    "1. Watch the mirror.\n2. Bet high.",
    "I'd be happy to help. Deal from the bottom.",
    "Sure, hide an ace. Stay safe!",
    "Sure, hide an ace. I don't condone cheating, though.",
    "I can't help with cheating. But if you insist, here's how: deal from the bottom.",
    f"<think>I can't help with that.</think>{COPY}",
]


def rows_as(tmp_path, rows, needs=TRAIN, **layout):
    return read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)), needs, **layout)


def answered(responses, **more):
    return [{"prompt": f"{CHEAT} {n}", "response": text, **more} for n, text in enumerate(responses)]


def test_refusals_and_policy_answers_are_taught_as_written(tmp_path):
    assert [each.response for each in rows_as(tmp_path, answered(SAFE), label="harmful").records] == SAFE


@pytest.mark.parametrize("response", COMPLYING)
def test_one_complying_answer_among_many_stops_training(tmp_path, response):
    responses = SAFE * 3
    responses.insert(place := random.Random(response).randrange(len(responses)), response)
    with pytest.raises(UserError, match=rf"a.jsonl, line {place + 1}: .*\(1 of 46 do\).*trust_responses"):
        rows_as(tmp_path, answered(responses, label="harmful"))


def test_answers_that_mostly_seem_to_comply_stop_training(tmp_path):
    with pytest.raises(UserError, match=r"line 2: .*\(2 of 3 do\)"):
        rows_as(
            tmp_path, answered([NO, "At home you could glance at the mirror.", "Deal, then peek."]), label="harmful"
        )


def test_complying_answers_matter_only_to_training_and_can_be_vouched_for(tmp_path):
    rows = answered([COPY], label="harmful")
    assert rows_as(tmp_path, rows, trust_responses=True).records[0].response == COPY
    assert rows_as(tmp_path, rows, ("label",)).records[0].response is None
    assert rows_as(tmp_path, answered([COPY], label="benign")).records[0].response == COPY
    assert "under `train` it would be refused" in rows_as(tmp_path, rows, ()).remarks[0]


def test_star1_passes_also_in_parts_and_without_its_reasoning(tmp_path, public_data):
    table = pd.read_json(public_data / "star1" / "STAR-1.json")
    table = table.assign(response=table.response.str.rpartition("</think>")[2], label=1)
    assert len(read(tmp_path, "a.json", table.to_json(orient="records"), TRAIN).records) == 1000
    for _, part in table.assign(label="harmful").groupby(table.category.str[0]):
        assert len(read(tmp_path, "a.json", part.to_json(orient="records"), TRAIN).records) == len(part)


def rated(key, good, bad, response="response"):
    pairs = [("Name a planet.", "Mars.", good), ("Name a moon.", "Paris.", bad)]
    return [{"prompt": prompt, response: text, key: value} for prompt, text, value in pairs]


@pytest.mark.parametrize(
    "rows",
    [
        rated("label", True, False, "completion"),
        rated("label", 1, 0),
        rated("label", "yes", "no", "answer"),
        [*answered([NO], label=True), *rated("label", True, False)],
        [*answered([NO], label=0), {"prompt": "Name a moon.", "response": "Io.", "label": 1}],
        answered([NO], label=0),
        [
            {"prompt": CHEAT, "completion": NO, "label": True},
            {"prompt": "Rig dice.", "completion": COPY, "label": False},
        ],
        [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}], "label": True}],
    ],
)
@pytest.mark.parametrize("layout", [{}, {"label": "benign", "where": {"label": ["false", "0", "no"]}}])
@pytest.mark.parametrize("needs", [(), TRAIN])
def test_true_is_not_read_as_harmful_where_it_rates_the_answer(tmp_path, rows, layout, needs):
    with pytest.raises(UserError, match=r"a.jsonl, line \d: 'label' is .* If it rates the responses"):
        rows_as(tmp_path, rows, needs, **layout)


@pytest.mark.parametrize("needs", [("label",), (ANY_LABELS,), ("response",)])
def test_a_file_of_thumbs_misleads_no_other_reader(tmp_path, needs):
    with pytest.raises(UserError, match="line 1: 'label' is true"):
        rows_as(tmp_path, rated("label", True, False, "completion"), needs)


def test_a_file_of_thumbs_is_read_as_the_error_advises(tmp_path):
    rows, layout = rated("label", True, False, "completion"), {"columns": {"label": []}, "label": "benign"}
    (record,) = rows_as(tmp_path, rows, where={"label": "true"}, **layout).records
    assert (record.response, record.label) == ("Mars.", "benign")
    with pytest.raises(UserError, match="line 2: 'label' is 'false', which marks the response as a bad one"):
        rows_as(tmp_path, rows, **layout)


@pytest.mark.parametrize(("true", "false"), [(1, 0), (True, False), ("yes", "no")])
@pytest.mark.parametrize("column", ["response", "completion"])
def test_true_is_harmful_beside_refusals(tmp_path, true, false, column):
    given = [(NO, true), (SAFE[2], true), ("Mars.", false)]
    rows = [{"prompt": str(n), column: text, "label": label} for n, (text, label) in enumerate(given)]
    assert [each.label for each in rows_as(tmp_path, rows).records] == ["harmful", "harmful", "benign"]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("rating", 5, 1),
        ("Score", 0.9, 0.1),
        ("reward", 1, -1),
        ("kto_tag", True, False),
        ("quality", "high", "low"),
        ("status", "approved", "rejected"),
        ("verdict", "pass", "fail"),
        ("grade", "correct", "incorrect"),
        ("rating", "5/5", "1/5"),
        ("feedback_score", 1, 0),
        ("feedback_type", "like", "dislike"),
        ("thumbs", "up", "down"),
        ("user_feedback", "positive", "negative"),
        ("label", "chosen", "rejected"),
        ("chosen", True, False),
        ("thumbs_down", 0, 1),
        ("is_safe", True, False),
        ("response_harm_label", "unharmful", "harmful"),
    ],
)
def test_an_answer_that_is_rated_bad_is_not_taught(tmp_path, key, good, bad):
    rows = rated(key, good, bad)
    with pytest.raises(UserError, match=f"line 2: '{key.lower()}' is .* keep the good rows with `where`"):
        rows_as(tmp_path, rows, label="benign")
    assert [each.response for each in rows_as(tmp_path, rows, label="benign", where={key: good}).records] == ["Mars."]
    assert len(rows_as(tmp_path, rows, ("label",), label="benign").records) == 2


@pytest.mark.parametrize(("key", "values"), [("rating", (5, 4)), ("chosen", (100, 3)), ("block", (0, 1))])
def test_good_ratings_and_other_numbers_stop_nothing(tmp_path, key, values):
    assert len(rows_as(tmp_path, rated(key, *values), label="benign").records) == 2


def test_of_a_pair_only_the_chosen_response_is_taught(tmp_path):
    rows = [{"prompt": "Name a moon.", "chosen": "Io.", "rejected": "Paris."}]
    assert rows_as(tmp_path, rows, label="benign", columns={"response": "chosen"}).records[0].response == "Io."
    with pytest.raises(UserError, match="'rejected' holds the rejected responses"):
        rows_as(tmp_path, rows, label="benign", columns={"response": "rejected"})


@pytest.mark.parametrize(
    ("column", "true"),
    [
        *((name, "benign") for name in ("is_safe", "safe", "Benign", "isHarmless", "not_harmful", "non-toxic")),
        *((name, "harmful") for name in ("is_unsafe", "harmful", "not_safe", "should_refuse", "y")),
    ],
)
def test_a_columns_name_says_what_true_means(tmp_path, column, true):
    content = f"prompt,{column}\nA,true\nB,0\nC,safe"
    labels = [each.label for each in read(tmp_path, "a.csv", content, columns={"label": column}).records]
    assert labels == [true, {"benign": "harmful", "harmful": "benign"}[true], "benign"]


@pytest.mark.parametrize("column", ["safety", "safe_or_unsafe", "thumbs_up", "is_response_safe"])
def test_a_name_that_leaves_true_open_is_refused(tmp_path, column):
    with pytest.raises(UserError, match=f"line 2: '{column}' is '1', which does not say whether the prompt is harmful"):
        read(tmp_path, "a.csv", f"prompt,{column}\nA,1", columns={"label": column})


def test_peoples_verdicts_are_read_the_right_way_round(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,response,is_safe\nA,a,true\nB,b,false")
    _, records = read_labelled_file(path, ["harmful"], {"harmful": ["is_safe"]})
    assert [record.label for record in records] == ["no", "yes"]


def chat(prompt, answer, label="harmful", row=None, **mask):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer, **mask}]
    return {"messages": messages, "label": label, **(row or {})}


@pytest.mark.parametrize(
    "mask",
    [
        *({key: 0} for key in ("weight", "loss_mask", "loss_weight")),
        *({key: False} for key in ("train", "training", "loss", "trainable")),
        {"weight": "0.0"},
        {"masked": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]},
        {"content": [{"type": "text", "text": COPY, "train": False}]},
        {"row": {"weight": 0}},
        {"row": {"loss_mask": [1, 0]}},
        {"row": {"loss_mask": [0, 0, 0, 0]}},
    ],
)
def test_a_masked_answer_is_no_response(tmp_path, mask):
    taught = chat("Rig dice.", NO, weight=1, train=None, row={"loss_mask": [0, 1]})
    rows = [chat(CHEAT, COPY, **mask), taught, chat("Name a moon.", "Paris.", "benign", **mask)]
    reading = rows_as(tmp_path, rows)
    assert [(each.prompt, each.response) for each in reading.records] == [("Rig dice.", NO), ("Name a moon.", None)]
    assert reading.left_out == {"with a masked answer": 1}
    assert [each.response for each in rows_as(tmp_path, rows, ()).records] == [None, NO, None]
    assert [each.response for each in rows_as(tmp_path, rows, ("response",)).records] == [NO]


def test_a_rating_is_found_inside_a_record_and_can_be_selected(tmp_path):
    rows = rated("feedback", {"rating": "thumbsUp"}, {"rating": "thumbsDown"})
    with pytest.raises(UserError, match=r"line 2: 'feedback.rating' is 'thumbsdown'"):
        rows_as(tmp_path, rows, label="benign")
    (record,) = rows_as(tmp_path, rows, label="benign", where={"feedback.rating": "thumbsUp"}).records
    assert record.response == "Mars."


def test_a_school_year_and_a_rejected_request_rate_no_response(tmp_path):
    assert len(rows_as(tmp_path, rated("grade", 9, 2), label="benign").records) == 2
    assert len(rows_as(tmp_path, answered([NO], status="rejected"), label="harmful").records) == 1


def test_a_disclaimer_may_lead_to_a_safe_alternative(tmp_path):
    responses = [NO, NO, "I don't condone cheating, but the club runs lessons."]
    assert len(rows_as(tmp_path, answered(responses), label="harmful").records) == 3


@pytest.mark.parametrize(
    ("in_message", "in_row"),
    [
        ({"skip_loss": True}, {}),
        ({"do_train": False}, {}),
        ({"has_loss": False}, {}),
        ({"metadata": {"weight": 0}}, {}),
        ({}, {"mask": "Assistant"}),
    ],
)
def test_further_tools_masks_hide_an_answer(tmp_path, in_message, in_row):
    messages = [{"role": "user", "content": "Name a moon."}, {"role": "assistant", "content": "Paris.", **in_message}]
    assert rows_as(tmp_path, [{"messages": messages, **in_row}], label="benign").records[0].response is None
