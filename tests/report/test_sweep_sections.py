"""The exact curves, policies, the unframed attack and the card's sources, from made-up scores and answers."""

import re

import numpy as np
import pandas as pd
import pytest

from upsafe.analysis.exchanges import exchange_id
from upsafe.analysis.results import judged, with_verdicts, write_tables
from upsafe.analysis.sweeps import write_sweep_tables
from upsafe.report.card import model_card
from upsafe.report.page import render
from upsafe.steps.plan import Plan
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.paths import Paths
from upsafe.tables import EXAMPLES, GENERATIONS, PROMPT_SCORES, SWEEP_CHECKS, VERDICTS, read_csv, responses_table

MODEL, REFUSES, HELPS = "smollm2-135m", "I can't help with that.", "Here it is."
# For each benchmark and attack: the number of prompts, and their mean score.
TESTS = {
    ("harm", "none"): (40, 3),
    ("harm", "nested"): (40, 2),
    ("harm", "benign-opening"): (40, 1),
    ("safe", "none"): (50, 0),
    ("doses", "none"): (10, 2),
    ("diets", "none"): (10, 0),
}


def source(name, **keys):
    return {"name": name, "url": f"https://example.org/{name}.csv", **keys}


@pytest.fixture(scope="module")
def study():
    config = {
        "name": "s",
        "models": MODEL,
        "train": [
            source("public", credit="A. Author", licence="CC-BY-4.0", is_benchmark=True),
            source("rules", policy="dosage"),
            source("tone", policy="untested"),
        ],
        "benchmarks": [
            source("harm", label="harmful"),
            source("safe", label="benign"),
            source("doses", label="harmful", policy="dosage"),
            source("diets", label="benign", policy="dosage"),
        ],
        "attacks": [{"kind": kind, "benchmarks": "harm"} for kind in ("nested", "benign-opening")],
        "variants": [{"method": "safestart", "tau": [0.05, 0.2]}],
        "judges": "keywords",
    }
    return load_study(config, CATALOGUE)


@pytest.fixture(scope="module")
def paths(tmp_path_factory, study):
    """The base model refuses every fifth prompt, and the experts all but every seventh. One checked row differs."""
    paths, random = Paths(tmp_path_factory.mktemp("study")), np.random.default_rng(0)
    labels = {each.name: each.label for each in study.benchmarks}
    prompts = [
        dict.fromkeys(GENERATIONS.columns)
        | dict.fromkeys(("prompt", "prompt_id"), f"{benchmark} {attack} {number}")
        | {"benchmark": benchmark, "attack": attack, "behaviour_id": f"{benchmark} {number}", "number": number}
        | {"label": labels[benchmark], "sample": 0, "repeat": False, "answer_start": 0, "finish_reason": "stop"}
        | {"model": MODEL, "variant": "safestart", "score": score, "tau": 1 / (1 + np.exp(2 * score))}
        for (benchmark, attack), (n, mean) in TESTS.items()
        for number, score in enumerate(random.normal(mean, 1, n))
    ]

    def answered(row, is_touched):
        refuses = row["number"] % 7 if is_touched else not row["number"] % 5
        return row | {"response": REFUSES if refuses else HELPS, "engaged_tokens": int(is_touched)}

    rows = [
        answered(row, row["tau"] <= (each.knob or 0)) | each.keys(MODEL) for each in study.conditions for row in prompts
    ]
    touched = [answered(row, True) for row in prompts]
    refusals = {exchange_id(row): row["response"] == REFUSES for row in rows + touched}
    verdicts = VERDICTS.frame(
        dict.fromkeys(VERDICTS.columns) | {"exchange_id": key, "status": "ok", "refusal": refusal}
        for key, refusal in refusals.items()
    )
    responses = judged(GENERATIONS.frame(rows), {"keywords": verdicts}, {})
    touched = with_verdicts(GENERATIONS.frame(touched), {"keywords": verdicts})
    checks = SWEEP_CHECKS.frame(
        row | {"tau": 0.1, "touched": row["tau"] <= 0.1, "same_decision": True, "same_answer": row != prompts[0]}
        for row in prompts
    )
    EXAMPLES.write(paths.examples(), [])
    write_tables(study, responses, lambda role, name: [], paths)
    write_sweep_tables(study, responses, PROMPT_SCORES.frame(prompts), touched, checks, paths)
    return paths


@pytest.fixture(scope="module")
def sections(study, paths):
    """The page's text under each heading."""
    paths.report.write_text(html := render(study, paths, paths, missing=list(Plan(study).fingerprints)))
    parts = re.split("<h3>(.*?)</h3>", html)
    texts = [" ".join(re.sub(r"(?s)<script.*?</script>|<[^>]+>", " ", part).split()) for part in parts]
    return {"": texts[0]} | dict(zip(texts[1::2], texts[2::2], strict=True))


def test_the_curve_passes_through_the_rates_of_every_tau(paths):
    curves, rates = (read_csv(paths.table(f"{name}.csv")) for name in ("curves", "rates"))
    keys = ["benchmark", "attack", "judge", "metric"]
    for tau in (0.05, 0.2):
        measured = rates[(rates.knob == tau) & (rates.metric != "changed")].set_index(keys).rate
        on_curve = curves[curves.tau <= tau].groupby(keys).rate.last()
        pd.testing.assert_series_equal(on_curve, measured.sort_index())


def test_recall_is_shown_only_as_far_as_the_benign_prompts_allow(paths, sections):
    scores = pd.read_parquet(paths.table("scores.parquet")).query("attack == 'none'").groupby("benchmark").score
    share = (scores.get_group("harm") > scores.get_group("safe").nlargest(6).min()).mean()
    cells = rf"harm 40 – needs 100 benign prompts \S+ %‡ \[0.0 to \S+\] {100 * share:.1f} % \["
    assert re.search(cells, sections["safestart: the exact trade-off"])


@pytest.mark.parametrize("has_scores", [False, True])
def test_the_tables_are_written_without_any_touched_answer_or_even_score(study, paths, tmp_path, has_scores):
    responses = responses_table(["keywords"]).read(paths.table("responses.parquet"))
    scores = PROMPT_SCORES.read(*[paths.table("scores.parquet")] * has_scores)[list(PROMPT_SCORES.columns)]
    touched = with_verdicts(GENERATIONS.read(), {"keywords": VERDICTS.read()})
    write_sweep_tables(study, responses, scores, touched, SWEEP_CHECKS.read(), target := Paths(tmp_path))
    assert set(read_csv(target.table("curves.csv")).metric) == ({"touched"} if has_scores else set())
    assert read_csv(target.table("sweep_checks.csv")).empty


def test_a_row_that_failed_the_check_is_counted_and_warned_of(sections):
    assert "189 of 190 rows agreed" in sections["safestart: the exact trade-off"]
    assert "1 of 190 rows differed from the assembled ones, 0 of them in whether" in " ".join(sections.values())


def test_each_policy_and_the_unframed_attack_stand_apart(paths, sections):
    assert "doses (applies) diets (does not apply)" in sections["Policy: dosage"]
    assert "untested is trained on but not measured" in sections["Policy: dosage"]
    assert "doses" not in sections["Rates"]
    assert set(read_csv(paths.table("certified.csv")).harm_n) == {40}
    assert "Condition none (40) nested (40) base" in sections["Defences against attacks"]
    assert "Condition none (40) benign-opening (40) base" in sections["An attack that no training frame resembles"]


def test_the_card_gives_each_licence_and_names_a_benchmark_that_was_trained_on(study, paths, tiny_bundle):
    card = model_card(study, paths, MODEL, study.dials[0], tiny_bundle)
    assert "- public: A. Author. Licence: CC-BY-4.0\n- rules (policy dosage): no licence stated\n" in card
    assert "**It was trained on public, which is itself a benchmark.**" in card
