"""Timings are not skewed by other load on the machine. The machine and its clock are simulated."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import tiny

from upsafe.backends.choice import BackendChoice
from upsafe.backends.timing import Reading, base_row, condition_row, take_turns
from upsafe.model.runtime import Runtime
from upsafe.stats.ratios import median_ratio
from upsafe.steps import cost
from upsafe.steps.timed_process import free_bytes

# The seconds that a batch takes on an idle machine. A first token takes a fifth of that.
BASE, DIAL = {"dial@0": 1, "dial@1": 1}, {"dial@0": 1, "dial@1": 1.25}
TRUE = {"dial@0": (1, 1), "dial@1": (0.8, 1.25)}
GB = 10**9
either_way = pytest.mark.parametrize("both_fit", [True, False])


@dataclass
class Machine:
    """A simulated machine. `slowness` maps a time to the factor by which work is slowed then."""

    slowness: object = lambda now: 1
    now: float = 0
    loaded: set = field(default_factory=set)
    most_loaded: int = 0
    starts: list = field(default_factory=list)
    readings: list = field(default_factory=list)

    def work(self, seconds):
        started = self.now
        for _ in range(10):
            self.now += seconds / 10 * self.slowness(self.now)
        return self.now - started


@dataclass
class Model:
    machine: Machine
    name: str
    seconds: dict
    peak: int

    def read(self, condition, measure):
        machine = self.machine
        if self.name not in machine.loaded:
            machine.loaded.add(self.name)
            machine.starts.append(self.name)
            machine.most_loaded = max(machine.most_loaded, len(machine.loaded))
            machine.work(10)
        machine.readings.append((self.name, condition, measure))
        seconds = machine.work(self.seconds[condition] / (1 if measure == "speed" else 5))
        return Reading(100 / seconds if measure == "speed" else seconds, self.peak, 4, 0)

    def unload(self):
        self.machine.loaded.discard(self.name)


def rows_on(machine, both_fit, repeats=2):
    dial, base = Model(machine, "dial", DIAL, 7), Model(machine, "base", BASE, 5)
    rounds = take_turns(dial, base, DIAL, repeats, both_fit=both_fit)
    return {name: condition_row(rounds, name) for name in DIAL} | {"base": base_row(rounds)}


def errors(rows):
    """Return the relative error of each reported ratio."""
    ratios = (
        (rows[name][key], true)
        for name in TRUE
        for key, true in zip(("speed_vs_base", "first_token_vs_base"), TRUE[name], strict=True)
    )
    return [abs(value / true - 1) for value, true in ratios if value is not None]


@either_way
def test_an_idle_machine_gives_the_true_ratios_and_each_models_own_memory(both_fit):
    rows = rows_on(Machine(), both_fit)
    assert errors(rows) == pytest.approx([0] * 4)
    keys = ("speed_vs_base_low", "speed_vs_base_high", "tokens_per_second", "base_tokens_per_second")
    assert [rows["dial@1"][key] for key in keys] == pytest.approx([0.8, 0.8, 80, 100])
    assert [row["peak_memory_bytes"] for row in rows.values()] == [7, 7, 5]
    assert (rows["base"]["speed_vs_base"], rows["base"]["tokens_per_second"]) == (1, pytest.approx(100))


@pytest.mark.parametrize(
    ("conditions", "first", "second"), [("a", "a-", "-a"), ("abc", "ab-c", "c-ba"), ("abcde", "ab-cde-", "dc-ba-e")]
)
def test_each_reading_is_close_to_the_base_models_and_who_goes_first_alternates(conditions, first, second):
    machine, seconds = Machine(), dict.fromkeys(conditions, 1)
    take_turns(Model(machine, "dial", seconds, 7), Model(machine, "base", seconds, 5), conditions, 2, both_fit=True)
    order = (name if model == "dial" else "-" for model, name, measure in machine.readings if measure == "speed")
    assert "".join(order) == first + second + first + second + first


@pytest.mark.parametrize("repeats", [1, 3, 30])
def test_where_two_models_do_not_fit_one_is_loaded_at_a_time_and_each_twice(repeats):
    rows = rows_on(machine := Machine(), both_fit=False, repeats=repeats)
    assert (machine.most_loaded, machine.starts) == (1, ["dial", "base", "dial", "base"])
    assert rows["dial@1"]["rounds"] == max(repeats, 6)


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3)])
def test_load_that_starts_or_stops_at_any_time_leaves_the_true_ratios(before, after):
    for moment in range(130):
        rows = rows_on(Machine(lambda now, moment=moment: before if now < moment else after), both_fit=True)
        assert errors(rows) == pytest.approx([0] * 4, abs=1e-9)


@either_way
def test_no_burst_of_load_gives_a_wrong_ratio(both_fit):
    found = [
        error
        for start in range(0, 120, 3)
        for end in range(start + 1, 240, 7)
        for error in errors(rows_on(Machine(lambda now, a=start, b=end: 3 if a < now < b else 1), both_fit))
    ]
    assert len(found) > 500 and max(found) < 1e-9


@pytest.mark.parametrize("repeats", [2, 30])
@pytest.mark.parametrize("start", range(1, 5))
def test_load_that_comes_and_goes_with_one_start_of_a_model_is_no_result(start, repeats):
    machine = Machine(lambda _: 3 if len(machine.starts) == start else 1)
    assert errors(rows_on(machine, both_fit=False, repeats=repeats)) == []


@either_way
def test_under_random_load_a_ratio_is_right_or_left_out(both_fit):
    found, draws = [], 300
    for seed in range(draws):
        rng = random.Random(seed)
        period, levels = rng.choice([0.3, 1, 3, 10, 30]), [rng.choice([1, 1, 2, 3]) for _ in range(2000)]
        found += errors(rows_on(Machine(lambda now, p=period, each=levels: each[int(now / p)]), both_fit))
    assert 0 < len(found) < 4 * draws
    assert sum(error > 0.2 for error in found) <= 0.01 * 4 * draws


def test_a_stray_round_is_outvoted_by_extra_rounds_for_that_ratio_alone():
    machine = Machine(lambda _: 3 if len(machine.readings) == 1 else 1)
    rows = rows_on(machine, both_fit=True)
    assert errors(rows) == pytest.approx([0] * 4)
    assert [rows[name]["rounds"] for name in DIAL] == [8, 5]


def test_rounds_that_disagree_give_their_range_alone_and_take_no_extra_rounds():
    # Of the three readings in a round, the first is slowed.
    machine = Machine(lambda _: 2 if len(machine.readings) % 3 == 1 else 1)
    row = rows_on(machine, both_fit=True)["dial@0"]
    assert (row["speed_vs_base"], row["first_token_vs_base"], row["rounds"]) == (None, None, 5)
    assert (row["speed_vs_base_low"], row["speed_vs_base_high"]) == pytest.approx((0.5, 1))
    assert "speed too noisy (range 0.50 to 1.00), time to first token too noisy" in cost._in_words(row)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([1] * 4, (None, 1, 1)),
        ([0.9, 1, 1, 1.05, 1.1], (1, 0.9, 1.1)),
        ([0.8, 1, 1, 1.05, 1.1], (None, 0.8, 1.1)),
        ([0.3, *[1] * 6], (None, 0.3, 1)),
        ([0.3, 0.9, *[1] * 5, 4], (1, 0.9, 1)),
        ([0.3, 0.3, *[1] * 6], (None, 0.3, 1)),
    ],
)
def test_a_ratio_takes_enough_rounds_that_agree(ratios, expected):
    assert median_ratio(ratios) == expected


@pytest.mark.parametrize(
    ("device", "vllm", "peak", "parameters", "fits"),
    [
        ("cpu", None, 1 * GB, 135e6, True),
        ("cpu", None, 4 * GB, 135e6, False),
        # The variant is a smaller model than the base.
        ("cpu", None, 1 * GB, 1.5e9, False),
        ("cpu", {}, 1 * GB, 135e6, False),
        ("cuda", None, 1 * GB, 135e6, False),
    ],
)
def test_two_models_are_loaded_at_once_only_on_a_cpu_with_room(device, vllm, peak, parameters, fits, monkeypatch):
    monkeypatch.setattr(cost, "free_bytes", lambda: 7 * GB)
    choice = BackendChoice(Runtime(tiny.torch.device(device), tiny.torch.float32), vllm)
    base = SimpleNamespace(choice=choice, base=SimpleNamespace(shape=lambda: SimpleNamespace(parameters=parameters)))
    assert cost._fits_beside(SimpleNamespace(peak_bytes=lambda: peak), base) is fits


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8 * 1024),
        ({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max\n"}, 8 * 1024),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/memory.max": "5000\n",
                "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\n",
            },
            4000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/job",
                "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "3000\n",
                "sys/fs/cgroup/memory/job/memory.stat": "rss 1\ntotal_rss 500\n",
            },
            2500,
        ),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_the_jobs_limits_leave(files, expected, tmp_path):
    for name, text in (files | {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected
