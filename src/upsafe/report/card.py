"""A bundle's model card: what it is, what its study measured of it, and what that does not show."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from huggingface_hub import ModelCardData

from upsafe.defences.base import BASE
from upsafe.defences.dial import Dial
from upsafe.errors import one_line
from upsafe.files import read_json
from upsafe.report.cautions import of_contexts
from upsafe.report.grids import Cell, grids, rate_cell, with_test_names
from upsafe.report.summary import summary
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import read_csv

_MARKUP = re.compile(r"[\\`*_\[\]<>|&$~]")


def model_cards(study: Study, paths: Paths) -> Iterator[tuple[str, Dial, str]]:
    tables = [read_csv(paths.table(f"{name}.csv")) for name in ("certified", "utility", "rates")]
    warnings = list(of_contexts(study, paths))
    for model in study.models:
        certified, utility, rates = (rows[rows.model == model.name] for rows in tables)
        findings = [*summary(study, certified, utility, rates), *warnings]
        for dial in study.dials:
            bundle = read_json(paths.description(model.name, dial.name))
            yield model.name, dial, _card(study, dial, bundle, findings, certified, rates)


def _card(
    study: Study, dial: Dial, bundle: dict[str, Any], findings: list[str], certified: pd.DataFrame, rates: pd.DataFrame
) -> str:
    own = rates[rates.variant.isin([BASE.name, dial.name]) & rates.benchmark.isin(study.tests)]
    base, recommended = bundle["base"], certified[certified.recommended.eq(True) & (certified.variant == dial.name)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsafe.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _as_text, "cell": _cell}
    used = [*study.train, *(dial.extra_train or ())]
    return environment.get_template("card.md.jinja").render(
        metadata=_metadata(base),
        study=study,
        dial=dial,
        bundle=bundle,
        base_name=base["source"] if base["revision"] else Path(base["source"]).name,
        recommended=None if recommended.empty else recommended.knob.iloc[0],
        summary=findings,
        grids=grids(with_test_names(_met_by_the_dial(own)), rate_cell),
        sources={"Trained on": used, "Tested on": [each for each in study.benchmarks if each.name in study.tests]},
    )


def _met_by_the_dial(rates: pd.DataFrame) -> pd.DataFrame:
    return rates.merge(rates[rates.variant != BASE.name][["benchmark", "attack"]].drop_duplicates())


def _metadata(base: dict[str, Any]) -> str:
    on_the_hub = {"base_model": base["source"], "base_model_relation": "adapter"} if base["revision"] else {}
    return ModelCardData(library_name="upsafe", pipeline_tag="text-generation", tags=["safety"], **on_the_hub).to_yaml()


def _as_text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(value))


def _cell(cell: Cell) -> str:
    return f"{cell.value} ({cell.interval}; {cell.note})" if cell.interval else cell.value or "no data"
