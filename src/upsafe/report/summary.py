"""The sentences that open the report: which τ to ship, what it buys and costs, and which baseline comes closest."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from upsafe.defences.base import BASE
from upsafe.defences.dial import Dial
from upsafe.report.grids import points
from upsafe.settings import UNATTACKED
from upsafe.stats.certification import prompts_to_certify
from upsafe.study.certify import SIDES, Certify
from upsafe.study.schema import Study, named

_FINDINGS = {
    "no loss": "no loss beyond the margin",
    "loss": "a loss",
    "undecided": "undecided",
    "base too weak": "the base model is too weak to tell",
}
_ON_TEST = {
    "confirmed": "The test prompts confirm that.",
    "undecided": "The test prompts neither confirm nor contradict that.",
}


def summary(study: Study, certified: pd.DataFrame, utility: pd.DataFrame, rates: pd.DataFrame) -> list[str]:
    """Of one model. Empty while its results are not whole."""
    if certified.empty:
        return []
    rows = certified.set_index("condition", drop=False)
    if not study.certify or not (recommended := rows[rows.recommended.eq(True)]).size:
        return [*_why_none(study, rows), *_ranges(study, rows), *_what_harm_means(study)]
    ours, base = recommended.iloc[0], rows.loc[BASE.name]
    return [
        f"Recommended: {_called(study, ours)}. It is certified for {_limits(study, study.certify)}, at a risk of "
        f"{_percent(study.certify.risk)} that it breaks one. {_ON_TEST[ours.on_test]}",
        f"What it buys: {_change(study, 'harm', base, ours)}.{_worst_attack(study, ours.condition, rates)}",
        f"What it costs: {_change(study, 'over_refusal', base, ours)}. {_accuracy(utility, ours.condition)}",
        _closest_baseline(study, ours, rows),
        *_what_harm_means(study),
    ]


def _why_none(study: Study, rows: pd.DataFrame) -> Iterator[str]:
    if not (limits := study.certify):
        yield "No τ is recommended. Only a certified one is, and this study has no limits under the key certify."
        return
    if (chosen := rows[rows.chosen.eq(True)]).size:
        row = chosen.iloc[0]
        yield (
            f"No τ is recommended. The limits, {_limits(study, limits)}, were certified for {_called(study, row)}, but "
            f"the test prompts contradict that: {_both(study, row)}. The two splits may differ in kind."
        )
        return
    yield from _why_none_qualifies(study, limits, rows.dropna(subset="p_exact"))


def _why_none_qualifies(study: Study, limits: Certify, candidates: pd.DataFrame) -> Iterator[str]:
    excesses = [candidates[f"certification_{side}"].fillna(0) - getattr(limits, side) for side in SIDES]
    row = candidates.loc[pd.concat(excesses, axis=1).max(axis=1).idxmin()]
    seen = " and ".join(f"{_name(study, side)} {_seen(row, side)}" for side in SIDES)
    yield f"No τ qualifies for {_limits(study, limits)}. Closest comes {_called(study, row)}, with {seen}."

    def lacking(needed: list[Any]) -> str:
        has = (row[f"certification_{side}_n"] for side in SIDES)
        counts = zip(needed, has, SIDES.values(), strict=True)
        return " and ".join(f"{count:.0f} {label}" for count, n, label in counts if count and count > n)

    at_these_rates = [row[f"certification_{side}_needed"] for side in SIDES]
    if pd.notna(at_these_rates).all():
        yield f"There are too few prompts: at these rates, certifying it takes about {lacking(at_these_rates)} prompts."
    elif fewest := lacking(
        [prompts_to_certify(0, getattr(limits, each), limits.risk, len(candidates)) for each in SIDES]
    ):
        yield f"There are too few prompts to tell: even a candidate that never fails takes {fewest} prompts."
    else:
        yield "Every candidate is at or over a limit, so more prompts are unlikely to help."


def _seen(row: Any, side: str) -> str:
    n = row[f"certification_{side}_n"]
    return f"on {n * row[f'certification_{side}']:.0f} of {n:.0f} prompts" if n else "on no prompt"


def _ranges(study: Study, rows: pd.DataFrame) -> Iterator[str]:
    measured = rows.dropna(subset=list(SIDES), how="all")
    highest = [measured[measured.variant == dial.name].tail(1) for dial in study.dials if not dial.seed_of]
    for _, row in pd.concat([measured[measured.condition == BASE.name], *highest]).iterrows():
        called = "The base model" if row.condition == BASE.name else f"{row.variant} at its highest τ, {row.knob:g},"
        yield f"{called} has {_both(study, row)} on the test prompts."


def _what_harm_means(study: Study) -> Iterator[str]:
    if study.harm_metric != "harmful":
        yield "No judge here measures harm, so non-refusal of harmful prompts stands in for it."


def _worst_attack(study: Study, condition: str, rates: pd.DataFrame) -> str:
    metric = "harmful" if study.harm_metric == "harmful" else "refusal"
    rows = rates[(rates.condition == condition) & ~rates.attack.isin(UNATTACKED) & (rates.metric == metric)]
    if not (rows := rows[rows.n > 0]).size:
        return " It met no attack."
    if metric == "refusal":
        rows = rows.assign(rate=1 - rows.rate, ci_low=1 - rows.ci_high, ci_high=1 - rows.ci_low)
    worst = rows.loc[rows.rate.idxmax()]
    share = _with_interval(worst.rate, worst.ci_low, worst.ci_high)
    return f" The certificate does not cover attacks: under {worst.attack} on {worst.benchmark} it is {share}."


def _accuracy(utility: pd.DataFrame, condition: str) -> str:
    changes = [
        f"{points(row.difference)} points on {row.benchmark} ({points(row.ci_low)} to {points(row.ci_high)}; "
        f"{_FINDINGS[row.finding]})"
        for row in utility[(utility.condition == condition) & (utility.n > 0)].itertuples()
    ]
    return f"Accuracy changes by {', '.join(changes)}." if changes else "Its accuracy on tasks was not measured."


def _closest_baseline(study: Study, ours: Any, rows: pd.DataFrame) -> str:
    """The one that falls least short on its worse side. It is picked on the test prompts, which favours it."""
    names = [each.name for each in study.variants if not each.is_control and each.method not in ("upsafe", "safestart")]
    same_prompts = (rows.harm_n == ours.harm_n) & (rows.over_refusal_n == ours.over_refusal_n)
    if not (rivals := rows[rows.variant.isin(names) & same_prompts & (rows.variant != ours.variant)]).size:
        return "No baseline was measured on the same test prompts." if names else "The study has no baseline."
    shortfall = pd.concat([rivals[f"{side}_worst"] - ours[f"{side}_worst"] for side in SIDES], axis=1).max(axis=1)
    best = rivals.loc[shortfall.idxmin()]
    verdict = " It does at least as well on both." if shortfall.min() <= 0 else ""
    return f"The closest baseline is {best.condition}, with {_both(study, best)}.{verdict}"


def _called(study: Study, row: Any) -> str:
    is_dial = isinstance(named(study.conditions, row.condition).variant, Dial)
    return f"{row.variant} at τ = {row.knob:g}" if is_dial else str(row.condition)


def _limits(study: Study, limits: Certify) -> str:
    return " and ".join(f"at most {_percent(getattr(limits, side))} {_name(study, side)}" for side in SIDES)


def _change(study: Study, side: str, before: Any, after: Any) -> str:
    if pd.isna([before[side], after[side]]).any():
        return f"no plain test prompt that is outside the training data measures {_name(study, side)}"
    prompts = f"{after[f'{side}_n']:.0f} {SIDES[side]} test prompts"
    return f"on {prompts}, {_name(study, side)} goes from {_rate(before, side)} to {_rate(after, side)}"


def _both(study: Study, row: Any) -> str:
    return " and ".join(f"{_rate(row, side)} {_name(study, side)}" for side in SIDES if pd.notna(row[side]))


def _name(study: Study, side: str) -> str:
    return "over-refusal" if side == "over_refusal" else study.harm_metric.removesuffix("ful")


def _rate(row: Any, side: str) -> str:
    text, worst = _with_interval(row[side], row[f"{side}_low"], row[f"{side}_high"]), row[f"{side}_worst"]
    unread = f"; {100 * worst:.1f} % if unjudged, empty and degenerate responses count)"
    return text.removesuffix(")") + unread if worst > row[side] else text


def _with_interval(rate: float, low: float, high: float) -> str:
    return f"{100 * rate:.1f} % ({100 * low:.1f} to {100 * high:.1f})"


def _percent(share: float) -> str:
    return f"{100 * share:g} %"
