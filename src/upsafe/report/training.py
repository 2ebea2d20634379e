"""What the report shows of how a model's dials were fitted."""

from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from upsafe.dials.dial import Dial
from upsafe.dials.safestart.calibration import prompts_needed
from upsafe.dials.safestart.dial import SafeStart
from upsafe.dials.upsafe.dial import OneStage
from upsafe.files import read_json
from upsafe.report import charts
from upsafe.report.table import Cell, Table, in_percent
from upsafe.study.keys import trainer
from upsafe.study.paths import Paths, job_name
from upsafe.study.schema import Study, named
from upsafe.tables import LOSSES, RESPLITS, ROUTING, SCAN

_STAGE_TITLES = {"train_experts": "Stage 1: safety experts", "train_router": "Stage 2: routers"}
_LEFT_OUT = {"too_long": "left out as too long", "not_refused": "left out: their answer has no short form"}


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
    marked = {f"{scanned}: {listed(dial['scanned'])}": dial["scanned"] for dial in dials}
    marked |= {f"pinned: {listed(dial['pinned'])}": dial["pinned"] for dial in dials if dial["pinned"]}
    marked |= {f"random: {listed(dial['random'])}": dial["random"] for dial in dials if dial["random"]}
    if published := [layer for layer in entry.published_layers if layer < len(scores)]:
        marked[f"published: {listed(published)}"] = published
    settings = Table.of((_settings(dial, entry.layers_from) for dial in dials), "facts")
    return {"scan": charts.scan_scores(scores, marked), "dials": dials, "settings": settings}


def fitted_baselines(study: Study, paths: Paths, model: str, missing: Collection[str]) -> Table:
    def fitted_with(owner: str) -> Cell:
        facts = read_json(paths.trained("fit_baseline", model, owner).summary)["fitted"]
        shown = ", ".join(f"{key} {round(value, 3):g}" for key, value in facts.items())
        return Cell(shown, data={key.capitalize(): value for key, value in facts.items()})

    owners = {each.name: trainer(study, "fit_baseline", each.name) for each in study.baselines}
    done = {name: owner for name, owner in owners.items() if job_name("fit_baseline", model, owner) not in missing}
    return Table.of(({"Baseline": name, "Fitted with": fitted_with(owner)} for name, owner in done.items()), "facts")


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
        if rule in dial.training_settings()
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
        served = [row for row in resplits if prompts_needed(row["tau"]) <= half]
        return shown | {"resplits": served, "touched": Table.of(map(_touched, served))}
    return shown | {"shares": charts.safety_shares(ROUTING.read(paths.routing(model, dial.name)))}


def _settings(dial: dict[str, Any], layers_from: str | None) -> dict[str, Any]:
    bundle, scanned, chosen = dial["bundle"], listed(dial["scanned"]), listed(dial["pinned"] or dial["random"])
    rank, how = bundle.get("rank"), "used" if dial["pinned"] else "random, used"
    return {
        "Variant": dial["name"],
        "Scanned layers": Cell(
            scanned,
            note=f"in {layers_from}" if layers_from else "",
            data={"Scanned layers": scanned, "Scanned in": layers_from},
        ),
        "Pinned layers": Cell(
            f"{chosen} ({how})" if chosen else "none",
            data={"Pinned layers": listed(dial["pinned"] or ()), "Random layers": listed(dial["random"])},
        ),
        "Experts": Cell(
            f"rank {rank}" if rank else "full", data={"Experts": "low-rank" if rank else "full", "Rank": rank}
        ),
        "Routing": _routing(bundle),
        **{f"Stage {n}": _stage(f"Stage {n}", bundle["training"][f"stage{n}"]) for n in (1, 2)},
    }


def _routing(bundle: dict[str, Any]) -> Cell:
    if bundle["method"] == "safestart":
        window, share = bundle["routing"]["window"], bundle["calibration"]["watch_share"]
        return Cell(f"window {window}, watch share {share:g}", data={"Window (tokens)": window, "Watch share": share})
    gate, scale = bundle["routing"]["gate"], bundle["routing"]["bias_scale"]
    return Cell(f"gate {gate}, C = {scale:.2f}", data={"Gate": gate, "C": scale})


def _stage(title: str, stage: dict[str, Any] | None) -> Cell:
    if not stage:
        return Cell("none")
    counts = {key: stage[key] for key in ("examples", "steps") if key in stage}
    left_out = {reason: stage[key] for key, reason in _LEFT_OUT.items() if stage.get(key)}
    return Cell(
        ", ".join(f"{count} {name}" for name, count in counts.items()),
        note="\n".join(f"{count} {reason}" for reason, count in left_out.items()),
        data={f"{title} {name}": count for name, count in (counts | left_out).items()},
    )


def _touched(row: dict[str, Any]) -> dict[str, Any]:
    mean, low, high = (f"{100 * row[key]:.1f} %" for key in ("mean", "low", "high"))
    return {
        "τ": row["tau"],
        "Mean touched share": Cell(mean, data=in_percent({"Mean touched share": row["mean"]})),
        "95 % of the splits": Cell(f"{low} to {high}", data=in_percent({"Low": row["low"], "High": row["high"]})),
    }


def listed(layers: Iterable[int]) -> str:
    return ", ".join(map(str, layers))
