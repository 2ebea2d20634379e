"""The alarms of drift, the log, and what a worker packs for the scheduler."""

import json
import random

import pytest
import torch

from upsafe.errors import UserError
from upsafe.serving.drift import SystemPromptDrift, TouchedShareDrift, system_key
from upsafe.serving.traffic_log import TrafficLog, is_traffic_log, read_scores
from upsafe.serving.vllm.step_reports import packed, unpacked


def first_alarm(prompts, tau, share, draws, requests):
    drift = TouchedShareDrift(prompts)
    for number in range(requests):
        drift.note(tau, draws.random() < share)
        if drift.alarm:
            return number
    return None


@pytest.mark.parametrize("prompts", [39, 1999])
def test_calibrated_traffic_rarely_alarms_although_the_calibration_has_its_own_error(prompts):
    draws, rank = random.Random(0), (prompts + 1) // 10
    shares = (draws.betavariate(rank, prompts + 1 - rank) for _ in range(40))
    assert sum(first_alarm(prompts, 0.1, share, draws, 1000) is not None for share in shares) <= 1


def test_a_tripled_share_alarms_within_two_windows_and_the_alarm_ends():
    draws = random.Random(0)
    assert all(first_alarm(1999, 0.1, 0.3, draws, 400) for _ in range(20))
    drift = TouchedShareDrift(99)
    for _ in range(20):
        drift.note(0.1, True)
    assert "20 of the last 20" in drift.alarm and "Attacks raise that share too" in drift.alarm
    for _ in range(100):
        drift.note(0.1, False)
    assert drift.alarm is None


@pytest.mark.parametrize(
    ("known", "prompts", "alarms"),
    [
        (["Be kind."], ["Be rude."] * 20, True),
        (["Today is 1 May."], ["Today is 22 May."] * 20, False),
        (None, ["Be kind."] * 20 + [""] * 11, True),
        (None, ["Be kind."] * 20 + ["Be kind.", "Be kind.", ""] * 20, False),
        (None, [f"You talk to {'x' * n}" for n in range(60)], False),
    ],
)
def test_a_changed_system_prompt_alarms(known, prompts, alarms):
    drift = SystemPromptDrift(known and list(map(system_key, known)))
    for prompt in prompts:
        drift.note(system_key(prompt))
    assert bool(drift.alarm) == alarms


def test_a_log_is_private_and_is_read_without_what_cannot_count(tmp_path):
    log, line = TrafficLog(path := tmp_path / "log"), {"score": 0.5, "gate": "g", "runtime": "cpu", "system": "s"}
    for each in (line, line | {"gate": "h"}, line | {"label": "harmful"}, {"event": "drift"}, line | {"score": None}):
        log.write(each)
    assert is_traffic_log(path) and path.stat().st_mode & 0o077 == 0
    path.write_text(f"\ufeff{path.read_text()}\n" + json.dumps(line)[:-9])
    read = read_scores(path, "g")
    assert (read.scores, read.left_out) == (
        [0.5],
        {"scored by another gate": 1, "labelled harmful": 1, "damaged lines": 2},
    )
    path.write_text(path.read_text() + "\n")
    log.write(line | {"runtime": "cuda"})
    with pytest.raises(UserError, match="on cpu and on cuda"):
        read_scores(path, "g")


def test_a_log_is_not_added_to_another_file(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("prompt\nHi\n")
    with pytest.raises(UserError, match="holds something else"):
        TrafficLog(path).check()


def test_a_score_and_two_flags_survive_packing():
    scores, nans, engaged = (
        torch.tensor([-3.7, 0.0, 1e-3, 12.5]),
        torch.tensor([0, 7, 0, 1]),
        torch.tensor([1, 1, 0, 0]),
    )
    found = zip(*map(unpacked, packed(scores, nans, engaged.bool()).tolist()), strict=True)
    assert list(map(list, found)) == [
        pytest.approx(scores.tolist(), rel=1e-6),
        (nans > 0).tolist(),
        engaged.bool().tolist(),
    ]
