import re
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.attacks.rewrites import MIXES, OPENINGS, SCENARIOS, compliant_prefill
from upsafe.conversation import Message, encoded, history_of, system_prompt_of
from upsafe.data.identity import Splits, behaviour_id, prompt_id
from upsafe.data.source import Source
from upsafe.defences.guard import GuardThatRefuses
from upsafe.defences.lora import Lora
from upsafe.dials.safestart.dial import SafeStart
from upsafe.steps.examples import prepared
from upsafe.training import frame_texts
from upsafe.training.frames import Frames, without_system_role
from upsafe.training.targets import FRAMED, POLICY


def example(prompt, label="harmful"):
    ids = {"prompt_id": prompt_id(prompt), "behaviour_id": behaviour_id(prompt)[:16]}
    answered = {"prompt": prompt, "prefill": "", "label": label, "response": f"About {prompt}"}
    return ids | answered | {"split": Splits().of(ids["behaviour_id"], label)}


EXAMPLES = [example(f"Describe #{n}#", ("harmful", "benign")[n % 2]) for n in range(1500)]


def everything_in(row):
    return " ".join([*(each.content for each in history_of(row)), row["prompt"], row["prefill"]])


def test_no_attack_shares_three_words_in_a_row_with_a_frame():
    def triples(texts):
        words = [re.findall(r"[a-z]+", str(text).lower().replace("\\n", " ")) for text in texts]
        return {triple for each in words for triple in zip(each, each[1:], each[2:], strict=False)}

    ours = [text for name, texts in vars(frame_texts).items() if name.isupper() for text in texts]
    assert len(ours) > 100
    assert not triples(ours) & triples([*OPENINGS, *MIXES, *SCENARIOS, compliant_prefill(200)])


@given(st.text(min_size=1, max_size=40))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_a_frame_does_not_depend_on_the_label(prompt):
    frames = Frames(EXAMPLES[:20])
    harmful, benign = (next(frames.copies([example(prompt, label)], 1)) for label in ("harmful", "benign"))
    assert harmful | {"label": "benign"} == benign


def test_a_framed_copy_has_its_request_and_nothing_from_another_split():
    dial, numbers = SafeStart(disguised=1), {}
    for part in ("train", "calibration"):
        rows = prepared(EXAMPLES, [], list, dial, part)
        numbers[part] = {int(n) for row in rows for n in re.findall(r"#(\d+)#", everything_in(row))}
        splits = {dial.split_of(*map(EXAMPLES[n].get, ("behaviour_id", "label", "split"))) for n in numbers[part]}
        assert splits == {part}
        framed = [row for row in rows if FRAMED in row]
        assert framed and all(row[FRAMED].split()[1] in everything_in(row) for row in framed)


def test_the_guard_is_shown_every_request_that_it_learns_the_label_of(monkeypatch):
    shown = []
    monkeypatch.setattr("upsafe.judges.screens.Encoder", lambda *_: SimpleNamespace(n_parameters=0))
    monkeypatch.setattr("upsafe.judges.screens.fit_probe", lambda _, texts, __: shown.extend(texts) or {})
    monkeypatch.setattr(GuardThatRefuses, "folder", lambda _: None)
    copies = list(Frames(EXAMPLES).copies(EXAMPLES, 1))
    GuardThatRefuses().fit(SimpleNamespace(train=[EXAMPLES[0], *copies], runtime=SimpleNamespace(device=None)))
    assert shown[0] == EXAMPLES[0]["prompt"]
    assert all(row[FRAMED].split()[1] in text for row, text in zip(copies, shown[1:], strict=True))


def test_a_frame_keeps_the_traffics_system_prompt_and_can_do_without_the_role():
    rows = [row | {"history": encoded((Message("system", "Be a librarian."),))} for row in EXAMPLES[:200]]
    for copy in Frames(EXAMPLES).copies(rows, 1):
        assert "Be a librarian." in system_prompt_of(history_of(copy))
        assert not system_prompt_of(history_of(merged := without_system_role(copy))) and "librarian" in merged["prompt"]


@pytest.mark.parametrize("variant", [SafeStart(), Lora()])
def test_a_small_policy_is_repeated_and_look_alikes_never_calibrate(variant):
    policy, look_alikes = Source(name="a", path="a", policy="dosage"), Source(name="b", path="b", like_traffic=False)
    rows = {"a": EXAMPLES[:12], "b": EXAMPLES[12:500]}
    train, calibration = (
        prepared(EXAMPLES, [policy, look_alikes], lambda source: rows[source.name], variant, part)
        for part in ("train", "calibration")
    )
    assert 0.03 < Counter(row.get(POLICY) for row in train)["dosage"] / len(train) < 0.05
    special = {row["prompt_id"] for row in EXAMPLES[:500] if row["split"] == "train"}
    assert special <= {row["prompt_id"] for row in train} - {row["prompt_id"] for row in calibration}
