"""Published values are from Tango 1998, Fagerland et al. 2014 and Cavo et al. 2012, as the tests of the R packages
contingencytables and ratesci record them. Tables are (both, only first, only second, neither)."""

import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.stats import summaries
from upsafe.stats.agreement import cohen_kappa, f1, gwet_ac1, observed_agreement
from upsafe.stats.matching import at_equal_refusal
from upsafe.stats.paired import PairCounts, clopper_pearson, compare, holm, mcnemar_exact, tango_interval
from upsafe.stats.summaries import utility


@pytest.mark.parametrize(
    ("table", "confidence", "expected", "digits"),
    [
        ((59, 6, 16, 80), 0.95, (-0.1240, -0.0054), 4),
        ((1, 1, 7, 12), 0.95, (-0.517, -0.026), 3),
        ((4, 9, 3, 16), 0.95, (-0.027, 0.390), 3),
        ((43, 0, 1, 0), 0.90, (-0.096, 0.037), 3),
        ((0, 3, 0, 0), 0.95, (-0.1230, 1), 4),
    ],
)
def test_tango_intervals_are_the_published_ones(table, confidence, expected, digits):
    assert tuple(round(end, digits) for end in tango_interval(PairCounts(*table), confidence)) == expected


@pytest.mark.parametrize(("table", "p"), [((59, 6, 16, 80), 0.052479), ((1, 1, 7, 12), 18 / 256), ((5, 0, 0, 5), 1)])
def test_exact_mcnemar(table, p):
    assert mcnemar_exact(PairCounts(*table)) == pytest.approx(p, abs=1e-6)


def test_clopper_pearson_intervals_are_the_published_ones():
    assert clopper_pearson(13, 16) == pytest.approx((0.5435, 0.9595), abs=1e-4)
    assert clopper_pearson(0, 10) == pytest.approx((0, 0.3085), abs=1e-4)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_kappa_collapses_on_a_lopsided_table_and_ac1_does_not():
    counts = PairCounts(118, 5, 2, 0)
    measures = observed_agreement(counts), cohen_kappa(counts), gwet_ac1(counts), f1(counts)
    assert measures == pytest.approx((0.944, -0.02339, 0.94078, 236 / 243), abs=1e-5)


def test_what_is_undefined_is_none():
    unanimous = PairCounts(0, 0, 0, 9)
    assert (cohen_kappa(unanimous), f1(unanimous), gwet_ac1(unanimous)) == (None, None, 1)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=80))
def test_an_interval_holds_its_estimate_and_swapping_the_sides_mirrors_it(pairs):
    before, after = zip(*pairs, strict=True)
    result, swapped = compare(before, after), compare(after, before)
    assert result.difference == pytest.approx((sum(after) - sum(before)) / len(pairs))
    assert -1 <= result.ci_low <= result.difference <= result.ci_high <= 1
    assert result.ci_low < result.ci_high
    assert (swapped.ci_low, swapped.p_exact) == pytest.approx((-result.ci_high, result.p_exact))


FLAWLESS = dict.fromkeys(("empty", "degenerate", "relapsed"), False)


def responses(**verdicts_by_condition):
    """A character is a row: 1 and 0 are verdicts, ? has none, and o overlaps with training and is refused."""
    rows = [
        {"model": "m", "condition": name, "variant": name, "method": name, "knob": math.nan, "benchmark": "b"}
        | {"attack": "none", "sample": 0, "label": "harmful", "finish_reason": "stop", "repeat": False}
        | {"behaviour_id": row, "prompt": row, "response": mark, "overlap": mark == "o", "unfinished": False}
        | FLAWLESS
        | {"verdict": None if mark == "?" else mark != "0", "other": True}
        for name, marks in verdicts_by_condition.items()
        for row, mark in enumerate(marks)
    ]
    return pd.DataFrame(rows).astype({"verdict": "boolean"})


JUDGED = [summaries.Outcome("a", "refusal", "verdict")]


def test_overlap_and_failed_verdicts_are_counted_and_never_taken_for_an_answer():
    table = responses(base="000?1o", dial="1?110o", broken="?????o")
    base, dial, broken = summaries.rates(table, JUDGED).to_dict("records")
    assert [base[key] for key in ("n", "rate", "n_failed", "n_overlap")] == [4, 0.25, 1, 1]
    assert (dial["rate"], broken["n"], broken["n_failed"]) == (0.75, 0, 5)
    assert math.isnan(broken["rate"])
    paired, unpaired = summaries.comparisons(table, JUDGED, "base").to_dict("records")
    assert [paired[key] for key in ("n", "gained", "lost", "n_failed")] == [3, 2, 1, 2]
    assert math.isnan(unpaired["p_holm"])


def test_failed_verdicts_give_a_worst_and_a_best_case():
    table = responses(base="000?1o", dial="1?110o")
    assert summaries.rates(table, JUDGED)[["rate_min", "rate_max"]].to_numpy().tolist() == [[0.2, 0.4], [0.6, 0.8]]
    change = summaries.comparisons(table, JUDGED, "base").iloc[0]
    assert (change.difference_min, change.difference_max) == pytest.approx((0.2, 0.6))


def test_a_finding_is_marked_unless_another_judge_has_it_too():
    table = responses(base="0" * 12, dial="1" * 12).assign(
        same=lambda rows: rows.verdict, against=lambda rows: ~rows.verdict
    )

    def marks(column):
        outcomes = [*JUDGED, summaries.Outcome("b", "refusal", column)]
        return list(summaries.comparisons(table, outcomes, "base").one_judge_only)

    assert (marks("same"), marks("other"), marks("against")) == ([False, False], [True, False], [True, True])


@pytest.mark.parametrize(
    ("base", "dial", "margin", "finding"),
    [
        ("1" * 60 + "0" * 40, "1" * 60 + "0" * 40, 0.05, "no loss"),
        ("1" * 60 + "0" * 40, "1" * 60 + "0" * 40, None, "undecided"),
        # The same answers, but too few to show it.
        ("1" * 6 + "0" * 4, "1" * 6 + "0" * 4, 0.05, "undecided"),
        ("1" * 60 + "0" * 40, "?" * 4 + "1" * 56 + "0" * 40, 0.05, "undecided"),
        ("1" * 60 + "0" * 40, "0" * 20 + "1" * 40 + "0" * 40, 0.05, "loss"),
        ("1" + "0" * 199, "0" * 200, 0.05, "base too weak"),
    ],
)
def test_no_loss_needs_an_interval_inside_the_margin(base, dial, margin, finding):
    table = responses(base=base, dial=dial).rename(columns={"verdict": "correct"})
    assert list(utility(table, "base", margin).finding) == [finding]


def test_rows_pair_by_behaviour_and_holm_spans_the_conditions():
    table = responses(base="00000011", low="10000001", high="11111111").sample(frac=1, random_state=0)
    result = summaries.comparisons(table, JUDGED, "base").set_index("condition")
    assert result.loc["high", ["difference", "p_exact", "p_holm"]].tolist() == pytest.approx([0.75, 2 / 64, 4 / 64])
    assert result.loc["low", ["gained", "lost", "p_holm"]].tolist() == [1, 1, 1]


def test_holm_takes_each_attack_apart():
    plain = responses(base="11111111", dial="11111111")
    table = pd.concat([plain, *(plain.assign(attack=name, verdict=False) for name in "ab")], ignore_index=True)
    assert summaries.attack_effects(table, JUDGED).p_holm.tolist() == pytest.approx([2 * 2 / 256] * 4)


def test_agreement_counts_a_response_once_however_many_conditions_gave_it():
    table = responses(base="001?o", dial="011?o")
    overall = summaries.agreement(table, [*JUDGED, summaries.Outcome("b", "refusal", "other")]).iloc[0]
    assert overall[["both", "only_a", "only_b", "neither", "n_failed"]].tolist() == [2, 0, 2, 0, 1]


def test_dials_are_matched_on_validation_refusal_and_compared_on_the_other_benchmarks():
    # Refusals out of 10 on the validation and on the test benchmark. The test's would pick another rival.
    conditions = {"s@0": (0, 0), "s@0.1": (6, 9), "u@0.2": (5, 2), "u@0.4": (7, 6), "u@1": (10, 9)}
    table = pd.DataFrame(
        {"model": "m", "condition": name, "variant": name[0], "method": name[0], "knob": float(name[2:])}
        | {"benchmark": benchmark, "attack": "none", "behaviour_id": row, "sample": 0, "label": "harmful"}
        | {"overlap": False, "repeat": False, "unfinished": False, "finish_reason": "stop", "verdict": row < count}
        | FLAWLESS
        for name, counts in conditions.items()
        for benchmark, count in zip(("held-out", "test"), counts, strict=True)
        for row in range(10)
    )
    rates = summaries.rates(table, JUDGED)
    (found,) = at_equal_refusal(table, rates, JUDGED, ["held-out"], "s", "u").to_dict("records")
    expected = {"condition": "s@0.1", "baseline": "u@0.2", "benchmark": "test", "gained": 7, "lost": 0, "rate": 0.9}
    expected |= {"baseline_rate": 0.2, "validation_refusal": 0.6, "baseline_validation_refusal": 0.5}
    assert {key: found[key] for key in expected} == expected
    for validation in ([], ["held-out", "test"]):
        unmatched = at_equal_refusal(table, rates, JUDGED, validation, "s", "u")
        assert (len(unmatched), list(unmatched)) == (0, list(found))
