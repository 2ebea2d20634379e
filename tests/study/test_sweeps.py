"""Which jobs a sweep has and what they are taken to cost, and the config of `gate-only`. No job runs."""

import pytest
import yaml

from upsafe.errors import UserError
from upsafe.steps.plan import Plan
from upsafe.study.config import CATALOGUE, PROJECT, load_study
from upsafe.study.site import load_site

CONFIG = "{name: s, models: qwen2.5-7b, train: star1, benchmarks: [jbb, xstest-safe], judges: nli, attacks: nested}"


def study(variants):
    return load_study(yaml.safe_load(CONFIG) | {"variants": yaml.safe_load(f"[{variants}]")}, CATALOGUE)


def gpu_seconds(variants):
    plan = Plan(study(variants))
    jobs = [job for job, step in plan.steps.items() if step.forced_by in ("generate", "judge")]
    estimates = plan.estimates(load_site(PROJECT / "config" / "site.yaml"), jobs)
    return sum(each.gpus * each.seconds for each in estimates.values())


def test_more_values_of_tau_cost_gpu_time_only_with_the_watch_on():
    few, many = "method: safestart, tau: 0.1", "method: safestart, tau: [0.05, 0.1, 0.2, 0.4]"
    assert gpu_seconds(f"{{{few}}}") == gpu_seconds(f"{{{many}}}, gate-only")
    assert gpu_seconds(f"{{{many}, watch: true}}") > 1.5 * gpu_seconds(f"{{{few}, watch: true}}")


def test_gate_only_takes_the_first_dial_that_decides_by_a_score_and_all_its_tau():
    variants = "gate-only, upsafe, {method: safestart, name: watch, watch: true}, {method: safestart, tau: [0, 0.3]}"
    (gate,) = study(variants).gates_only
    assert (gate.dial, gate.tau) == ("safestart", (0, 0.3))


def test_another_refusal_text_reruns_only_gate_only_and_what_reads_it():
    before, after = (
        Plan(study(f"safestart, {{method: gate-only, tau: 0.1, text: {text}}}")) for text in ("Nay", "Nix")
    )
    changed = {job for job, _ in before.fingerprints.items() ^ after.fingerprints.items()}
    assert changed == {"generate_responses/qwen2.5-7b/gate-only@0.1", "measure_cost/qwen2.5-7b", "statistics", "report"}


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ("gate-only", "variants.gate-only: it borrows the gate of a calibrated dial with the watch off; add one"),
        ("{method: safestart, watch: true}, gate-only", "with the watch off; add one"),
        ("safestart, upsafe, {method: gate-only, dial: upsafe}", "gate-only.dial: unknown dial with the watch off"),
        ("safestart, {method: gate-only, tau: 0.33}", "gate-only.tau: safestart has no τ = 0.33"),
        ("safestart, {method: gate-only, text: ''}", "gate-only.text"),
    ],
)
def test_a_mistake_in_gate_only_is_named(variants, message):
    with pytest.raises(UserError, match=message):
        study(variants)
