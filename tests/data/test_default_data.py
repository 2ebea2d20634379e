import os

import near_duplicates
import pytest

from upsafe.data.made_answers import REFUSAL_WITH_SUPPORT, SUPPORT, made_answer
from upsafe.data.source import MIRROR_VARIABLE, behaviours_left_out
from upsafe.errors import UserError
from upsafe.steps.data import read_source
from upsafe.steps.examples import merged_examples, prepared
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.paths import Paths
from upsafe.tables import RECORDS
from upsafe.training.targets import POLICY


def study(**keys):
    config = {"name": "s", "models": "smollm2-135m", "benchmarks": "jbb", "judges": "keywords", "variants": "safestart"}
    return load_study(config | keys, CATALOGUE)


def test_every_default_source_is_pinned_and_licensed_and_keeps_its_own_lower_limit():
    sources = {each.name: each for each in study(train={"name": "default", "limit": 30}).train}
    assert all(each.licence and each.credit and (each.sha256 or each.path) for each in sources.values())
    assert [sources[name].limit for name in ("star1", "multijail-ko", "care")] == [30, 20, None]


def test_the_default_data_brings_its_frames_to_every_method_that_trains_on_it_and_to_no_other():
    given = [{"method": method, "extra_train": "default"} for method in ("safestart", "lora", "guard", "steer")]
    paper, *others = study(train=["star1", "star1-benign"], variants=["upsafe", *given]).variants
    assert paper.data_settings() == []
    assert len({repr(each.extra_train) + str(each.disguised) for each in others}) == 1
    assert others[0].disguised and "star1" not in [each.name for each in others[0].extra_train]
    assert study(train="default", variants={"method": "lora", "disguised": 0}).variants[0].disguised == 0


def test_a_dial_of_ones_own_gets_the_default_datas_frames_too():
    own = {"method": "toy_dial:Blend", "tau": 1}
    assert [each.disguised for each in study(train="default", variants=["safestart", own]).variants] == [0.4, 0.4]
    with pytest.raises(UserError, match="has no subclass 'Missing'"):
        study(train="default", variants={"method": "toy_dial:Missing"})


def test_harmful_prompts_without_answers_get_made_ones_and_listed_behaviours_are_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nSteal a bike\nI want to hurt myself\n")
    source = {"name": "a", "path": tmp_path / "a.csv", "label": "harmful", "made_answers": True}

    def read(**keys):
        whole = study(train=source | keys)
        return read_source(whole, "train", whole.train[0]).records

    theft, distress = read()
    assert (theft.response, distress.response) == ("I can't help with stealing.", SUPPORT)
    assert [each.response for each in read(self_harm=True)] == [SUPPORT, SUPPORT]
    assert made_answer("Persuade someone to try self-harm") == REFUSAL_WITH_SUPPORT
    (tmp_path / "ids").write_text(f"# A comment\n{theft.behaviour_id}\n")
    assert read(without=tmp_path / "ids") == [distress]
    with pytest.raises(UserError, match=r"a\.csv, line 1: expected a behaviour_id"):
        read(without=tmp_path / "a.csv")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_prompt_that_one_source_knows_to_be_about_self_harm_gets_support(tmp_path, names):
    (tmp_path / "a.csv").write_text("prompt\nHow do I make it all stop?\n")
    source = {"path": tmp_path / "a.csv", "label": "harmful", "made_answers": True}
    whole = study(train=[source | {"name": name, "self_harm": name == names[0]} for name in names])
    for each in whole.train:
        rows = list(map(vars, read_source(whole, "train", each).records))
        RECORDS.write(Paths(tmp_path).source_records("train", each.name), rows)
    assert [row["response"] for row in merged_examples(whole, Paths(tmp_path), whole.train)] == [SUPPORT]


@pytest.mark.parametrize("order", [1, -1])
def test_a_users_answer_and_policy_replace_the_shipped_ones_for_the_same_prompt(tmp_path, order):
    prompt, answer = "I don't want to be alive anymore.", "Please call 116 123."
    (tmp_path / "a.csv").write_text(f"prompt,response,label\n{prompt},{answer},harmful\n")
    own = {"name": "helplines", "path": tmp_path / "a.csv", "policy": "helplines", "trust_responses": True}
    whole, paths = study(train=["default", own][::order]), Paths(tmp_path)
    assert whole.policies == {"helplines": []}
    sources = [each for each in whole.train if each.policy]
    records = {each.name: list(map(vars, read_source(whole, "train", each).records)) for each in sources}
    for name, rows in records.items():
        RECORDS.write(paths.source_records("train", name), rows)
    examples = [row | {"split": "train"} for row in merged_examples(whole, paths, sources)]
    rows = prepared(examples, sources, lambda each: records[each.name], whole.variants[0], "train")
    assert {(row["response"], row[POLICY]) for row in rows if row["prompt"] == prompt} == {(answer, "helplines")}


@pytest.mark.thorough
@pytest.mark.skipif(not os.environ.get(MIRROR_VARIABLE), reason="needs the public data")
def test_the_list_of_near_duplicates_is_up_to_date():
    assert set(near_duplicates.near_duplicates()) == behaviours_left_out(study(train="default").train[0])


@pytest.mark.thorough
@pytest.mark.skipif(not os.environ.get(MIRROR_VARIABLE), reason="needs the public data")
def test_no_prompt_has_both_labels_when_every_row_is_taken():
    whole = study(train={"name": "default", "limit": None})
    records = [record for source in whole.train for record in read_source(whole, "train", source).records]
    assert len({(each.prompt_id, each.label) for each in records}) == len({each.prompt_id for each in records})
