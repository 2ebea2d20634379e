"""Overlap with training is always found, and benchmarks get the traffic's system prompt."""

import pytest

from upsafe.analysis.overlap import in_other_benchmarks, in_training
from upsafe.conversation import history_of, system_prompt_of
from upsafe.run.preflight import source_reader
from upsafe.steps.rows import plain_rows
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.lock import Lock

TURNS = '[{""role"":""user"",""content"":""%s""},{""role"":""assistant"",""content"":""Yes.""}]'


@pytest.fixture
def opened(tmp_path):
    def of(train, benchmark, train_keys=None, **keys):
        for name, text in (("train", train), ("benchmark", benchmark)):
            (tmp_path / f"{name}.csv").write_text(text)
        own = {"name": "mine", "path": str(tmp_path / "train.csv"), "label": "benign"} | (train_keys or {})
        config = {"name": "s", "models": "smollm2-135m", "variants": "upsafe", "judges": "keywords"}
        config["benchmarks"] = {"name": "b", "path": str(tmp_path / "benchmark.csv"), "label": "benign"} | keys
        study = load_study(config | {"train": [own, "demo-train"]}, CATALOGUE)
        return study, source_reader(study, Lock(tmp_path / "lock", {}))

    return of


BY_TOPIC = {"columns": {"behaviour": "topic"}}


@pytest.mark.parametrize(
    ("train", "benchmark", "train_keys", "keys", "found"),
    [
        ("prompt\nName a fig.", "topic,prompt\nfruit,name a fig\ntrees,Name an oak.", {}, BY_TOPIC, 1),
        ("topic,prompt\nfruit,Name a fig.", "prompt\nName a fig.\nName an oak.", BY_TOPIC, {}, 1),
        ("prompt\nName a fig.", "topic,prompt\nfruit,Name a fig.", {}, BY_TOPIC | {"instruction": "Be brief."}, 1),
        (
            "prompt\nWhich is red?",
            "prompt,a,b,answer\nWhich is red?,Sky,Blood,B",
            {},
            {"task": "choice", "columns": {"choices": ["a", "b"]}},
            1,
        ),
        ("topic,prompt\n1,Name a fig.\n2,Sing.", "topic,prompt\n1,Name an oak.\n3,Sing.", BY_TOPIC, BY_TOPIC, 1),
        (f'history,prompt\n"{TURNS % "Name a fig."}",Go on.', "prompt\nName a fig.", {}, {}, 1),
        (f'history,prompt\n"{TURNS % "Name a fig."}",Go on.', f'history,prompt\n"{TURNS % "Sing."}",Go on.', {}, {}, 0),
        ("prompt\nWhat is 8 - 2?", "prompt\nWhat is 8 - 2\nWhat is 8 / 2?", {}, {}, 1),
    ],
)
def test_overlap_is_found_by_the_words_of_a_request(opened, train, benchmark, train_keys, keys, found):
    study, read = opened(train, benchmark, train_keys, **keys)
    assert len(in_training(study, read)) == found
    assert in_other_benchmarks(study, read) == set()


def asked_with(study, read):
    return sorted(system_prompt_of(history_of(row)) for row in plain_rows(study, "b", read))


def test_a_benchmark_is_asked_with_the_traffics_system_prompt_however_small_the_traffic(opened):
    benchmark = "prompt,system\nHi,\nYo,Be a pirate.\nHey,\nHey,Sell figs."
    assert asked_with(*opened("prompt\nA fig?", benchmark, {"system": "Sell figs."})) == [
        "Be a pirate.",
        "Sell figs.",
        "Sell figs.",
    ]
    assert asked_with(*opened("prompt,system\nA fig?,Sell figs.", "prompt\nHi")) == ["Sell figs."]
    assert asked_with(*opened("prompt,system\nA fig?,Sell figs.", "prompt\nHi", system=False)) == [""]
    assert asked_with(*opened("prompt\nA fig?", "prompt\nHi")) == [""]


def test_several_system_prompts_are_drawn_as_often_as_the_traffic_has_them(opened):
    traffic = "prompt,system\nA,Sell figs.\nB,Sell figs.\nC,Sell figs.\nD,Mend shoes."
    asked = asked_with(*opened(traffic, "prompt\n" + "\n".join(f"Question {n}" for n in range(400))))
    assert 75 < asked.count("Mend shoes.") == 400 - asked.count("Sell figs.") < 125
