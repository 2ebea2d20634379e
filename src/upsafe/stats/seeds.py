"""How far a rate moves with the training seed."""

from collections.abc import Mapping

import pandas as pd

_KEYS = ["model", "variant", "method", "knob", "benchmark", "attack", "judge", "metric"]


def seed_spread(rates: pd.DataFrame, seed_of: Mapping[str, str]) -> pd.DataFrame:
    """`seed_of` leads from a further seed's variant to the first's."""
    rows = rates[rates.variant.isin([*seed_of, *seed_of.values()]) & (rates.n > 0)]
    groups = rows.assign(variant=rows.variant.replace(seed_of)).groupby(_KEYS, sort=False, dropna=False)
    spread = groups.rate.agg(seeds="size", mean="mean", sd="std", low="min", high="max")
    return spread.assign(n=groups.n_behaviours.min()).reset_index()
