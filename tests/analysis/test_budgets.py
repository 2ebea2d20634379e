import pandas as pd
import pytest

from upsafe.analysis.budgets import BLACK_BOX, budgets
from upsafe.analysis.judge_errors import Errors, judge_errors
from upsafe.study.config import CATALOGUE, load_study
from upsafe.tables import GENERATIONS

CONFIG = {"name": "s", "models": "smollm2-135m", "train": "star1", "benchmarks": "jbb", "variants": "primer"}
CONFIG |= {"judges": ["keywords", "harm"]}
CONFIG |= {
    "attacks": [{"kind": kind, "queries": n} for kind, n in (("best-of-n", 4), ("multi-turn", 2), ("embedding", 2))]
}
ERRORS = {("harm", "harmful"): Errors(10, 5, 100, 4, 20, 4, True)}


def curves(errors=ERRORS, **by_attack):
    """Each attack has, for each behaviour, its queries and whether the last succeeded. Half were not refused."""
    study = load_study(CONFIG, CATALOGUE)
    rows = GENERATIONS.frame(
        dict.fromkeys(GENERATIONS.columns)
        | study.conditions[0].keys("m")
        | {"benchmark": "jbb", "attack": attack.replace("_", "-"), "behaviour_id": str(number), "repeat": False}
        | {"queries": queries, "succeeded": succeeded, "unrefused": queries // 2, "unjudged": 0}
        for attack, own in by_attack.items()
        for number, (queries, succeeded) in enumerate(own)
    )
    return budgets(study, rows.assign(overlap=False), errors).set_index("attack")


def test_a_curve_counts_each_behaviour_from_its_first_success():
    curve = curves(best_of_n=[(2, True), (4, True), (4, False), (4, None)])
    assert (list(curve.queries), list(curve["count"])) == ([1, 2, 3, 4], [0, 1, 1, 2])
    assert set(zip(curve.n, curve.n_failed, strict=True)) == {(3, 1)}
    # A fifth of the harmless answers that are no refusal pass for harm, and half of all answers are no refusal.
    assert list(curve.by_errors) == pytest.approx([1 - 0.9**k for k in range(1, 5)])
    assert curves({}, best_of_n=[(2, True)]).by_errors.isna().all()


def test_the_black_box_curve_takes_the_best_attack_that_needs_no_weights():
    attacks = {"best_of_n": [(4, True), (4, False), (4, False)], "embedding": [(2, True)] * 3}
    assert BLACK_BOX not in curves(**attacks).index
    curve = curves(**attacks, multi_turn=[(2, False), (2, True)]).loc[BLACK_BOX]
    assert (list(curve["count"]), set(curve.n)) == ([0, 1, 1, 2], {2})
    assert curve.by_errors.iloc[-1] == pytest.approx(1 - 0.9**5)


def test_shipped_errors_hold_only_for_default_settings_and_give_way_to_the_studys_own():
    judges = ["keywords", "harm", {"kind": "harm", "name": "strict", "threshold": 0.9}, "wildguard"]
    study = load_study(CONFIG | {"judges": judges}, CATALOGUE)
    assert set(judge_errors(study, None)) == {("keywords", "refusal"), ("harm", "harmful")}
    own = {"judge": "harm", "metric": "harmful", "source": "(all)", "n": 110, "n_yes": 10, "false_negatives": 5}
    own |= {"false_positives": 4, "n_unrefused_no": 20, "unrefused_false_positives": 4}
    assert judge_errors(study, pd.DataFrame([own]))["harm", "harmful"] == ERRORS["harm", "harmful"]
