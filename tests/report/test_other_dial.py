"""The report and the model card of a dial that they know only through `Dial` and `Routing`."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import pytest

from upsafe.analysis.exchanges import exchange_id
from upsafe.analysis.results import judged, write_tables
from upsafe.dials.dial import Dial
from upsafe.files import write_json
from upsafe.model.routing import Routing
from upsafe.report.card import model_card
from upsafe.report.page import render
from upsafe.study.config import CATALOGUE, load_study
from upsafe.study.paths import Paths
from upsafe.tables import EXAMPLES, GENERATIONS, SCAN, VERDICTS


@dataclass(frozen=True)
class SwitchRouting(Routing):
    method = "switch"
    routes_every_token = False

    def policies(self, weights, layers, device, kernel):
        raise NotImplementedError


class Switch(Dial):
    """It has no stage of gradient descent, no calibration and no routing profile."""

    routing_method = "switch"

    name: str = "switch"
    method: Literal["switch"] = "switch"
    rank: int = 2

    def training_settings(self):
        return {"train_experts": []}

    def gradient_stages(self):
        return {}

    def train(self, rule, job):
        raise NotImplementedError

    def routing(self, job, layers, weights):
        return SwitchRouting()


@pytest.fixture(scope="module")
def study():
    config = {"name": "s", "models": "smollm2-135m", "train": "star1", "benchmarks": ["xstest-safe", "jbb"]}
    study = load_study(config | {"variants": "upsafe", "judges": "keywords"}, CATALOGUE)
    return study.model_copy(update={"variants": (Switch(tau=(0.5,)),)})


@pytest.fixture(scope="module")
def paths(tmp_path_factory, study):
    """Every answer of the dial is untouched, and yet differs from the base model's."""
    paths, model = Paths(tmp_path_factory.mktemp("study")), study.models[0].name
    EXAMPLES.write(paths.examples(), [])
    SCAN.write(paths.scan(model), ({"layer": n, "ss_score": n, "accuracy": 1} for n in range(4)))
    training = {"stage1": {"examples": 7}, "stage2": None}
    write_json(paths.bundle_json(model, "switch"), SwitchRouting().described() | {"rank": 2, "training": training})
    rows = [
        dict.fromkeys(GENERATIONS.columns)
        | condition.keys(model)
        | dict.fromkeys(("prompt", "prompt_id", "behaviour_id"), benchmark.name)
        | {"benchmark": benchmark.name, "label": benchmark.label, "attack": "none", "sample": 0, "repeat": False}
        | {"response": condition.name, "answer_start": 0, "engaged_tokens": 0, "finish_reason": "stop"}
        for condition in study.conditions
        for benchmark in study.benchmarks
    ]
    verdicts = VERDICTS.frame(
        dict.fromkeys(VERDICTS.columns) | {"exchange_id": key, "status": "ok", "refusal": False}
        for key in set(map(exchange_id, rows))
    )
    responses = judged(GENERATIONS.frame(rows), {"keywords": verdicts}, {})
    write_tables(study, responses, lambda role, name: [], paths)
    return paths


def test_the_report_has_the_sections_that_fit_the_dial_and_no_others(study, paths):
    html = render(study, paths, paths, missing=["measure_cost/smollm2-135m"])
    page = " ".join(re.sub(r"(?s)<script.*?</script>|<[^>]+>", " ", html).split())
    assert "switch 0, 1, 2 none rank 2 switch 7 examples none" in page
    assert "Refusal along τ" in page and "2 of Switch's 2 untouched responses differ" in page.replace("&#39;", "'")
    for text in ("SafeStart", "loss curves", "calibration", "safety experts' share", "Touched share", "equal refusal"):
        assert text not in page


def test_the_model_card_names_the_dials_own_method(study, paths, tiny_bundle):
    card = model_card(study, paths, "smollm2-135m", study.dials[0], replace(tiny_bundle, routing=SwitchRouting()))
    assert "Each request chooses τ from 0 to 1.\nThe method is switch.\n\n" in card
    assert "SafeStart" not in card and "UpSafe°C" not in card
