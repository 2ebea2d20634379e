"""What the report shows of how a model's dials were fitted."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from upsafe.defences.dial import Dial
from upsafe.defences.one_stage import OneStage
from upsafe.defences.safestart import SafeStart
from upsafe.files import read_json
from upsafe.model.calibration import prompts_needed
from upsafe.report import charts
from upsafe.study.paths import Paths, job_name
from upsafe.study.plan import trainer
from upsafe.study.schema import Study, named
from upsafe.tables import LOSSES, RESPLITS, ROUTING, SCAN

_STAGE_TITLES = {"train_experts": "Stage 1: safety experts", "train_router": "Stage 2: routers"}


def training(
    study: Study, paths: Paths, model: str, bundles: dict[str, Any], missing: Collection[str]
) -> dict[str, Any]:
    """Empty until the model is scanned, and with each dial once it is whole."""
    entry, chooser = named(study.models, model), study.scanned_for(model)
    if any(job_name("scan_layers", each) in missing for each in (model, chooser)):
        return {}
    scores, choosing = SCAN.read(paths.scan(model)), SCAN.read(paths.scan(chooser))
    dials = [
        _dial(study, paths, model, dial, choosing, bundles[dial.name])
        for dial in study.dials
        if dial.name in bundles and job_name("profile_routing", model, dial.name) not in missing
    ]
    scanned = f"scanned in {chooser}" if entry.layers_from else "scanned"
    marked = {f"{scanned}: {_listed(dial['scanned'])}": dial["scanned"] for dial in dials}
    marked |= {f"pinned: {_listed(dial['pinned'])}": dial["pinned"] for dial in dials if dial["pinned"]}
    marked |= {f"random: {_listed(dial['random'])}": dial["random"] for dial in dials if dial["random"]}
    if published := [layer for layer in entry.published_layers if layer < len(scores)]:
        marked[f"published: {_listed(published)}"] = published
    return {"scan": charts.scan_scores(scores, marked), "dials": dials, "layers_from": entry.layers_from}


def fitted_baselines(study: Study, paths: Paths, model: str, missing: Collection[str]) -> dict[str, dict[str, float]]:
    owners = {each.name: trainer(study, "fit_baseline", each.name) for each in study.baselines}
    return {
        name: read_json(paths.trained("fit_baseline", model, owner).summary)["fitted"]
        for name, owner in owners.items()
        if job_name("fit_baseline", model, owner) not in missing
    }


def further_training(study: Study, paths: Paths, model: str, missing: Collection[str]) -> dict[str, dict[str, float]]:
    names = (each.name for each in study.further_trained if job_name("train_further", model, each.name) not in missing)
    return {name: read_json(paths.trained("train_further", model, name).summary)["fitted"] for name in names}


def _dial(
    study: Study, paths: Paths, model: str, dial: Dial, scores: pd.DataFrame, bundle: dict[str, Any]
) -> dict[str, Any]:
    curves = {
        "Experts and routers at once" if isinstance(dial, OneStage) else title: LOSSES.read(
            paths.trained(rule, model, trainer(study, rule, dial.name)).losses
        )
        for rule, title in _STAGE_TITLES.items()
        if rule in dial.fitting()
    }
    shown = {
        "name": dial.name,
        "bundle": bundle,
        "scanned": dial.scanned_layers(scores.ss_score.tolist()),
        "pinned": named(study.models, model).pinned_layers(dial),
        "random": bundle["layers"] if dial.random_layers else [],
        "losses": charts.loss_curves(curves),
    }
    if isinstance(dial, SafeStart):
        resplits = RESPLITS.read_rows(paths.resplits(model, trainer(study, "calibrate", dial.name)))
        half = bundle["calibration"]["prompts"] // 2
        return shown | {"resplits": [row for row in resplits if prompts_needed(row["tau"]) <= half]}
    return shown | {"shares": charts.safety_shares(ROUTING.read(paths.routing(model, dial.name)))}


def _listed(layers: list[int]) -> str:
    return ", ".join(map(str, layers))
