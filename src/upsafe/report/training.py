"""The report's sections on the layer scan and on training."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from upsafe.dials.dial import Dial
from upsafe.files import read_json
from upsafe.model.routing import Routing
from upsafe.report import charts
from upsafe.report.table import Cell, Table, in_percent
from upsafe.study.keys import variant_that_trains
from upsafe.study.model import Model
from upsafe.study.paths import Paths, job_name
from upsafe.study.schema import Study, named
from upsafe.tables import LOSSES, RESPLITS, ROUTING, SCAN

_LEFT_OUT = {"too_long": "left out as too long"}


def training(
    study: Study, paths: Paths, model: str, bundles: dict[str, Any], missing: Collection[str]
) -> dict[str, Any]:
    """The values for training.html. A partial report has none before the scan, and leaves out unfinished dials."""
    entry, chooser = named(study.models, model), study.model_to_scan(model)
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
    settings = Table.of((_settings(dial, entry.layers_from) for dial in dials), "facts")
    return {"scan": charts.scan_scores(scores, marked), "dials": dials, "settings": settings}


def fitted_baselines(study: Study, paths: Paths, model: str, missing: Collection[str]) -> Table:
    def fitted_with(owner: str) -> Cell:
        facts = read_json(paths.trained("fit_baseline", model, owner).summary)["fitted"]
        shown = ", ".join(f"{key} {round(value, 3):g}" for key, value in facts.items())
        return Cell(shown, data={key.capitalize(): value for key, value in facts.items()})

    owners = {each.name: variant_that_trains(study, "fit_baseline", each.name) for each in study.baselines}
    done = {name: owner for name, owner in owners.items() if job_name("fit_baseline", model, owner) not in missing}
    return Table.of(({"Baseline": name, "Fitted with": fitted_with(owner)} for name, owner in done.items()), "facts")


def further_training(study: Study, paths: Paths, model: str, missing: Collection[str]) -> dict[str, dict[str, float]]:
    names = (each.name for each in study.further_trained if job_name("train_further", model, each.name) not in missing)
    return {name: read_json(paths.trained("train_further", model, name).summary)["fitted"] for name in names}


def layers_beside_published(study: Study, paths: Paths, missing: Collection[str]) -> Table:
    def scan_cell(title: str, scanned: str, published: Sequence[int]) -> Cell:
        if job_name("scan_layers", scanned) in missing:
            return Cell("missing")
        layers = sorted(SCAN.read(paths.scan(scanned)).nsmallest(len(published), "ss_score").layer)
        common = len(set(layers) & set(published))
        data = {title: _listed(layers), f"{title}: in common": common}
        return Cell(_listed(layers), note=f"{common} of {len(published)} in common", data=data)

    def cells(model: Model) -> dict[str, Any]:
        published, of_relative = _listed(model.published_layers), Cell("")
        if relative := model.layers_from:
            cell = scan_cell("The relative's scan", relative, model.published_layers)
            of_relative = cell._replace(value=f"{relative}: {cell.value}", data={"Relative": relative, **cell.data})
        return {
            "Model": model.name,
            "Published": Cell(
                f"{published} (used)" if model.use_published_layers else published,
                data={"Published": published, "Published are used": model.use_published_layers},
            ),
            "Its own scan": scan_cell("Its own scan", model.name, model.published_layers),
            "The scan of a relative, used instead": of_relative,
        }

    return Table.of(cells(model) for model in study.models if model.published_layers)


def _dial(
    study: Study, paths: Paths, model: str, dial: Dial, scores: pd.DataFrame, bundle: dict[str, Any]
) -> dict[str, Any]:
    curves = {
        stage.title: LOSSES.read(paths.trained(rule, model, variant_that_trains(study, rule, dial.name)).losses)
        for rule, stage in dial.gradient_stages().items()
    }
    shown: dict[str, Any] = {
        "name": dial.name,
        "bundle": bundle,
        "scanned": dial.scanned_layers(scores.ss_score.tolist()),
        "pinned": named(study.models, model).pinned_layers(dial),
        "random": bundle["layers"] if dial.random_layers else [],
        "losses": charts.loss_curves(curves) if curves else None,
    }
    if dial.has_routing_profile:
        shown["shares"] = charts.safety_shares(ROUTING.read(paths.routing_profile(model, dial.name)))
    if dial.is_calibrated:
        resplits = RESPLITS.read_rows(paths.resplits(model, variant_that_trains(study, "calibrate", dial.name)))
        text, rows = dial.calibration_report(bundle, resplits)
        shown |= {"calibration": text, "touched": Table.of(map(_touched, rows))}
    return shown


def _settings(dial: dict[str, Any], layers_from: str | None) -> dict[str, Any]:
    bundle, scanned, chosen = dial["bundle"], _listed(dial["scanned"]), _listed(dial["pinned"] or dial["random"])
    rank, how = bundle.get("rank"), "used" if dial["pinned"] else "random, used"
    routing, routing_data = Routing.from_description(bundle).summary()
    return {
        "Variant": dial["name"],
        "Scanned layers": Cell(
            scanned,
            note=f"in {layers_from}" if layers_from else "",
            data={"Scanned layers": scanned, "Scanned in": layers_from},
        ),
        "Pinned layers": Cell(
            f"{chosen} ({how})" if chosen else "none",
            data={"Pinned layers": _listed(dial["pinned"] or ()), "Random layers": _listed(dial["random"])},
        ),
        "Experts": Cell(
            f"rank {rank}" if rank else "full", data={"Experts": "low-rank" if rank else "full", "Rank": rank}
        ),
        "Routing": Cell(routing, data=routing_data),
        **{f"Stage {n}": _stage(f"Stage {n}", bundle["training"][f"stage{n}"]) for n in (1, 2)},
    }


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


def _touched(row: Mapping[str, Any]) -> dict[str, Any]:
    mean, low, high = (f"{100 * row[key]:.1f} %" for key in ("mean", "low", "high"))
    return {
        "τ": row["tau"],
        "Mean touched share": Cell(mean, data=in_percent({"Mean touched share": row["mean"]})),
        "95 % of the splits": Cell(f"{low} to {high}", data=in_percent({"Low": row["low"], "High": row["high"]})),
    }


def _listed(layers: Iterable[int]) -> str:
    return ", ".join(map(str, layers))
