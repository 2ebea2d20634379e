"""A bundle's model card: what the bundle is, what its study measured, and the limits of those results."""

import re
from typing import Any

import jinja2
import pandas as pd
from huggingface_hub import ModelCardData

from upsafe.data.source import Source
from upsafe.defences.defence import BASE
from upsafe.dials.dial import Bundled, Dial
from upsafe.errors import one_line
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import Bundle
from upsafe.report.cautions import context_cautions
from upsafe.report.summary import summary
from upsafe.report.table import Cell, grids, rate_cell, with_test_names
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import read_csv

_MARKUP = re.compile(r"[\\`*_\[\]<>|&$~]")


def model_card(study: Study, paths: Paths, model: str, dial: Bundled, bundle: Bundle) -> str:
    """The README.md for `bundle`, which is the exported copy."""
    tables = (read_csv(paths.table(f"{name}.csv")) for name in ("certified", "utility", "rates"))
    certified, utility, rates = (rows[rows.model == model] for rows in tables)
    dial_rates = rates[rates.variant.isin([BASE.name, dial.name]) & rates.benchmark.isin(study.test_names)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsafe.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _as_text, "cell": _cell, "terms": _terms}
    # The study does not know what an existing bundle was trained on.
    trained_on = study.sources_of(dial) if isinstance(dial, Dial) else ()
    return environment.get_template("card.md.jinja").render(
        metadata=_metadata(bundle.base),
        study=study.for_model(model),
        dial=dial,
        bundle=bundle,
        summary=[*summary(study, certified, utility, rates), *context_cautions(study, paths)],
        grids=grids(with_test_names(_only_the_dials_tests(dial_rates)), rate_cell),
        trained_on_benchmarks=[each.name for each in trained_on if each.is_benchmark],
        sources={
            **({"Trained on": trained_on} if trained_on else {}),
            "Tested on": [each for each in study.benchmarks if each.name in study.test_names],
        },
    )


def _only_the_dials_tests(rates: pd.DataFrame) -> pd.DataFrame:
    """Drop the benchmarks and attacks that only the base model was tested on."""
    return rates.merge(rates[rates.variant != BASE.name][["benchmark", "attack"]].drop_duplicates())


def _metadata(base: BaseIdentity) -> str:
    on_the_hub: dict[str, Any] = {"base_model": base.source, "base_model_relation": "adapter"} if base.revision else {}
    return ModelCardData(library_name="upsafe", pipeline_tag="text-generation", tags=["safety"], **on_the_hub).to_yaml()


def _terms(source: Source) -> str:
    """A credit may state the licence itself."""
    parts = source.credit.removesuffix("."), source.licence and f"Licence: {source.licence}"
    return ". ".join(filter(None, parts)) or "no licence stated"


def _as_text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(value))


def _cell(cell: Cell) -> str:
    return f"{cell.value} ({cell.interval}; {cell.note})" if cell.interval else cell.value or "no data"
