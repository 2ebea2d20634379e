from pathlib import Path

import pytest
import yaml

from upsafe.errors import UserError
from upsafe.study.config import load_study, read_yaml
from upsafe.study.plan import Plan, trainer
from upsafe.study.schema import Study

ROOT = Path(__file__).resolve().parents[1]
CATALOGUE = ROOT / "resources" / "catalogue.yaml"
MINIMAL = "{name: s, models: smollm2-135m, train: star1, benchmarks: jbb, variants: upsafe, judges: [keywords, nli]}"


def study(changes="{}"):
    return load_study(yaml.safe_load(MINIMAL) | yaml.safe_load(changes), CATALOGUE, "my.yaml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("benchmark: [jbb]", "unknown key 'benchmark'; did you mean 'benchmarks'"),
        ("variants: {method: upsafe, stage1: {epoch: 1}}", "variants.upsafe.stage1: unknown key 'epoch'"),
        ("variants: {methd: upsafe}", "unknown key 'methd'"),
        ("variants: {method: upsave}", "unknown method 'upsave'; did you mean 'upsafe'"),
        ("variants: {method: upsafe, tau: [0, 1.5]}", "variants.upsafe.tau: .* less than or equal to 1, got 1.5"),
        ("variants: {method: upsafe, tau: -0.1}", "variants.upsafe.tau: .* got -0.1"),
        ("variants: {method: upsafe, tau: [.nan]}", "variants.upsafe.tau: .* finite"),
        ("variants: {method: upsafe, tau: [on]}", "variants.upsafe.tau: expected a number"),
        ("variants: {method: upsafe, tau: [1, 1.0]}", "listed twice"),
        ("variants: {method: upsafe, tau: []}", "at least one"),
        ("variants: {method: upsafe, top_k: 4}", "top_k must be below n_experts"),
        ("variants: [upsafe, upsafe]", "the name 'upsafe' is taken"),
        ("variants: {method: upsafe, name: base}", "the name 'base' is taken"),
        ("benchmarks: [jbbb]", "unknown name 'jbbb'; did you mean 'jbb'"),
        ("benchmarks: [{name: jbb, limt: 5}]", "benchmarks.jbb: unknown key 'limt'"),
        ("benchmarks: [{name: a, url: 'https://example.org/a.csv'}]", "needs its sha256"),
        ("benchmarks: []", "benchmarks: needs at least one"),
        ("judges: [keyword]", "did you mean 'keywords'"),
        ("name: ../up", "name: string should match"),
        ("kernel: {architecture: a6000}", "kernel.architecture"),
        ("format_version: 2", "format_version"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=f"^my.yaml: .*{message}"):
        study(changes)


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("name: a\nseed: 1\nname: b\n")
    with pytest.raises(UserError, match="'name' is given twice"):
        read_yaml(tmp_path / "a.yaml")


def test_conditions_are_base_and_each_variant_at_each_tau():
    found = study("variants: [{method: upsafe, tau: [1, 0.5, 0]}, {method: upsafe, name: b, tau: 0.05}]").conditions
    assert [condition.name for condition in found] == ["base", "upsafe@0", "upsafe@0.5", "upsafe@1", "b@0.05"]


def test_a_learning_rate_that_yaml_reads_as_text_is_a_number():
    assert study("variants: {method: upsafe, stage1: {learning_rate: 1e-3}}").dials[0].stage1.learning_rate == 0.001


def test_a_snapshot_reads_back_as_the_same_study():
    original = study("variants: {method: upsafe, layers: [3, 1], bias_scale: auto}")
    assert Study.model_validate(original.model_dump(mode="json")) == original


def test_variants_that_train_alike_share_their_training():
    three = study(
        "variants: [upsafe, {method: upsafe, name: b, gate: released}, {method: upsafe, name: c, stage2: {epochs: 1}}]"
    )
    assert [trainer(three, "train_experts", name) for name in "bc"] == ["upsafe", "upsafe"]
    assert [trainer(three, "train_router", name) for name in "bc"] == ["upsafe", "c"]


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ("variants: {method: upsafe, n_experts: 4, stage1: {epochs: 20}}", set()),
        ("variants: {method: upsafe, stage2: {epochs: 1}}", {"train_router", "report"}),
        ("variants: {method: upsafe, gate: released}", {"bundle", "report"}),
        ("generation: {max_new_tokens: 9}", {"generate_responses", "report"}),
        ("kernel: {architecture: sm_90}", {"build_kernel", "report"}),
        ("judges: [keywords, {name: nli, threshold: 0.9}]", {"judge_responses", "report"}),
        ("seed: 1", {"report"}),
    ],
)
def test_a_fingerprint_covers_its_own_slice_of_the_config(changes, rules):
    before, after = Plan(study()).fingerprints, Plan(study(changes)).fingerprints
    assert {job.split("/")[0] for job in after if after[job] != before[job]} == rules


def test_the_conda_environment_pins_what_is_tested():
    def normal(pins):
        return {pin.lower().replace("_", "-") for pin in pins}

    pins = read_yaml(ROOT / "envs" / "upsafe.yaml")["dependencies"][-1]["pip"]
    assert normal(pins) <= normal((ROOT / "constraints.txt").read_text().splitlines())
