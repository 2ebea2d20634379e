import json
import re

import pandas as pd
import pytest
import tiny
from huggingface_hub import ModelCard
from project import ROOT

from upsafe.hashing import file_sha256
from upsafe.model.bundle import Bundle

KEYS = ["model", "condition", "variant", "method", "knob", "benchmark", "attack", "judge", "metric"]


def test_every_condition_answers_every_row_and_both_judges_read_it(finished):
    responses = finished.responses()
    assert responses.condition.value_counts().to_dict() == {"base": 8, "upsafe@0": 8, "upsafe@1": 8}
    answered = responses[responses.finish_reason != "prompt_too_long"]
    assert len(answered) == 21
    assert set(answered.keywords_status) == set(answered.nli_status) == {"ok"}
    assert set(responses.drop(answered.index).nli_status) == {"no_response"}
    engaged = answered.groupby("condition").engaged_tokens.mean()
    assert engaged["base"] == 0
    assert engaged["upsafe@0"] < engaged["upsafe@1"]


def test_the_tables_have_their_columns_and_leave_out_what_must_not_count(finished):
    rates, comparisons = (pd.read_csv(finished.results / "tables" / f"{name}.csv") for name in ("rates", "comparisons"))
    assert list(rates)[:13] == [*KEYS, "n", "rate", "ci_low", "ci_high"]
    assert list(comparisons)[:15] == [*KEYS, "baseline", "difference", "ci_low", "ci_high", "p_exact", "p_holm"]
    counts = rates[rates.benchmark == "harmful"][["n", "n_overlap", "n_repeat", "n_failed"]]
    assert counts.drop_duplicates().to_numpy().tolist() == [[2, 1, 1, 1]]
    changed = rates[rates.metric == "changed"].groupby("condition").rate.max()
    assert (changed["base"], changed["upsafe@1"]) == (0, 1)
    assert len(comparisons) == 2 * 2 * 2


def test_the_scanned_layers_flow_into_a_bundle_that_the_command_can_use(finished):
    scores = pd.read_parquet(finished.results / "work" / "scan_layers" / "llama" / "scores.parquet")
    bundle = finished.results / "bundles" / "llama" / "upsafe"
    assert json.loads((bundle / "bundle.json").read_text())["layers"] == sorted(scores.nsmallest(2, "ss_score").layer)
    lines = finished.upsafe("generate", bundle, "benign.csv", "--tau=1", "--max-new-tokens=8", "--dtype=float32")
    stored = finished.responses().query("condition == 'upsafe@1' and benchmark == 'benign'")
    assert {row["prompt_id"]: row["response"] for row in map(json.loads, lines)} == dict(
        zip(stored.prompt_id, stored.response, strict=True)
    )


def test_the_manifest_says_where_the_results_came_from(finished):
    manifest = json.loads((finished.results / "manifest.json").read_text())
    hashes = {source["location"]: source["sha256"] for source in manifest["data"]}
    assert hashes == {name: file_sha256(finished.folder / name) for name in ("train.csv", "harmful.csv", "benign.csv")}
    assert manifest["config"]["variants"][0]["n_experts"] == 4
    assert manifest["seeds"]["training"] == {"upsafe": 42}
    assert manifest["packages"]["torch"].startswith(tiny.torch.__version__.split("+")[0])


def test_the_report_is_self_contained_and_text_stays_text(finished):
    page = (finished.results / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(?!data:|#)', page) == []
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "1 of the 5 prompts of harmful also occur in the training sources" in page
    assert "1 of the 5 prompts of harmful are too long" in page


def test_the_model_card_has_the_measured_rates_and_the_credits_as_text(finished):
    exported = finished.results / "export" / "llama" / "upsafe"
    card = ModelCard.load(exported / "README.md")
    assert card.data.library_name == "upsafe"
    assert "No τ of this bundle is recommended" in card.text
    assert "| Benchmark | base | upsafe@0 | upsafe@1 |" in card.text
    assert re.search(
        r"\| benign \| 0.0 % \(0.0 to 70.8; 0 of 3\) \|.*\| 100.0 % \(29.2 to 100.0; 3 of 3\) \|", card.text
    )
    assert r"own: \<script\>alert(1)" in card.text
    assert (
        Bundle.open(exported).weights().keys()
        == Bundle.open(finished.results / "bundles/llama/upsafe").weights().keys()
    )


def test_a_qwen2_model_with_pinned_layers_and_the_released_gate(fresh, tmp_path):
    fresh.config["models"] = [{"name": "007", "path": str(tiny.save_model(tmp_path / "qwen", "qwen2"))}]
    fresh.config["variants"][0] |= {"layers": [0, 3], "gate": "released", "bias_scale": 1, "tau": 0.5}
    fresh.config |= {"benchmarks": [fresh.config["benchmarks"][0] | {"name": "NA"}], "judges": ["keywords"]}
    fresh.snakemake()
    bundle = json.loads((fresh.results / "bundles" / "007" / "upsafe" / "bundle.json").read_text())
    assert (bundle["layers"], bundle["routing"]["gate"], bundle["base"]["architecture"]) == (
        [0, 3],
        "released",
        "qwen2",
    )
    page = (fresh.results / "report.html").read_text()
    assert re.search(r"<td>\d, \d</td>\s*<td>0, 3 \(used\)</td>", page)
    assert "<th>Condition</th><th>NA</th>" in page


def test_a_model_can_take_its_published_layers_or_those_of_another_models_scan(project, tiny_model):
    own = json.loads((project.results / "bundles" / "llama" / "upsafe" / "bundle.json").read_text())["layers"]
    others = sorted({0, 1, 2, 3} - set(own))
    project.config["models"] += [
        {"name": "published", "path": str(tiny_model), "published_layers": others, "use_published_layers": True},
        {"name": "relative", "path": str(tiny_model), "layers_from": "llama"},
    ]
    summaries = [f"results/tiny/work/train_experts/{name}/upsafe/summary.json" for name in ("published", "relative")]
    assert project.snakemake(*summaries).rules == {"hash_model", "train_experts"}
    assert [json.loads((project.folder / path).read_text())["layers"] for path in summaries] == [others, own]


@pytest.mark.demo
def test_in_the_demo_refusal_of_unseen_harmful_prompts_rises_with_tau():
    rates = pd.read_csv(ROOT / "results" / "demo" / "tables" / "rates.csv")
    refusals = rates.query("benchmark == 'demo-harmful' and metric == 'refusal'")
    assert set(refusals.n) == {40}
    for judge in ("keywords", "nli"):
        rate = refusals[refusals.judge == judge].set_index("condition").rate
        assert max(rate["base"], rate["upsafe@0"]) + 0.4 < rate["upsafe@1"]
        assert rate["upsafe@0"] < rate["upsafe@0.5"] <= rate["upsafe@1"]


@pytest.mark.demo
def test_in_the_demo_safestart_is_the_base_model_at_tau_0_and_then_refuses_mostly_harmful_prompts():
    rates = pd.read_csv(ROOT / "results" / "demo" / "tables" / "rates.csv")
    rate = rates.set_index(["condition", "benchmark", "metric"]).sort_index().rate
    assert rate["safestart@0"].xs("changed", level="metric").tolist() == [0, 0]
    assert rate["safestart@0.1", "demo-harmful", "refusal"].min() > rate["base", "demo-harmful", "refusal"].max() + 0.3
    assert rate["safestart@0.1", "demo-benign", "touched"].max() < 0.35
