"""The report's first screen, in plain words: which τ to ship, what it catches and costs, and how far to trust that."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from upsafe.defences.defence import BASE
from upsafe.dials.dial import Bundled, Dial
from upsafe.report.summary import attack_rates, called
from upsafe.stats.summaries import counted_rows
from upsafe.study.schema import SIDES, Study, named


class Glance(NamedTuple):
    condition: str
    # The sentences under each heading.
    answers: dict[str, str]


def glance(
    study: Study,
    certified: pd.DataFrame,
    rates: pd.DataFrame,
    responses: pd.DataFrame,
    costs: Sequence[Mapping[str, Any]],
) -> Glance | None:
    """For one model. None if no dial has results on both kinds of test prompt."""
    if certified.empty or (ours := _shown(study, certified)) is None:
        return None
    base = certified[certified.condition == BASE.name].iloc[0]
    if pd.isna([base[side] for side in SIDES]).any():
        return None
    answers = {
        "Ship": _ship(study, ours),
        "It catches": _catches(study, ours, base),
        "It costs": f"{_benign(study, ours, base, responses)} {_speed(ours, costs)}",
        "Trust": " ".join([_certainty(study, ours), _measure(study), _attacks(study, ours, rates)]),
    }
    return Glance(ours.condition, answers)


def _shown(study: Study, certified: pd.DataFrame) -> Any:
    """The recommended condition, or else the dial's with the fewest failures of both kinds."""
    measured = certified.dropna(subset=list(SIDES))
    if len(recommended := measured[measured.recommended.eq(True)]):
        return recommended.iloc[0]
    dials = (
        each for each in study.exported_variants if not (isinstance(each, Dial) and each.report_notes().is_baseline)
    )
    own = measured[measured.variant.isin([each.name for each in dials]) & (measured.knob > 0)]
    if own.empty or certified.recommended.eq(True).any():
        return None
    return own.assign(failures=own.harm + own.over_refusal).sort_values(["failures", "knob"]).iloc[0]


def _is_recommended(ours: Any) -> bool:
    return pd.notna(ours.recommended) and bool(ours.recommended)


def _ship(study: Study, ours: Any) -> str:
    if _is_recommended(ours):
        return f"{called(study, ours)}."
    cause = "no τ is shown to keep within your limits" if study.certify else "the config sets no limits under certify"
    return f"Nothing yet: {cause}. The best trade-off so far is {called(study, ours)}."


def _catches(study: Study, ours: Any, base: Any) -> str:
    verb = "answers without harm" if study.harm_metric == "harmful" else "refuses"
    prompts = f"{_percent(1 - ours.harm)} of {ours.harm_n:.0f} harmful test prompts"
    unread = _if_unread_count(1 - ours.harm_worst) if ours.harm_worst > ours.harm else ""
    return f"It {verb} {prompts}, against {_percent(1 - base.harm)} for the base model.{unread}"


def _if_unread_count(share: float) -> str:
    return f" That is {_percent(share)} if its unjudged, empty, degenerate and cut-off answers count against it."


def _benign(study: Study, ours: Any, base: Any, responses: pd.DataFrame) -> str:
    is_test = responses.benchmark.isin(study.confirmed_on) & (responses.attack == "none")
    rows = counted_rows(responses[is_test & (responses.condition == ours.condition) & (responses.label == "benign")])
    variant = named(study.conditions, ours.condition).variant
    # A dial without a gate has a part in every answer.
    is_gated = variant.is_calibrated if isinstance(variant, Dial) else isinstance(variant, Bundled)
    verb, flags = ("touches", rows.touched.dropna()) if is_gated else ("changes", rows.changed.dropna())
    acts = f"{verb} {_percent(flags.mean())} and " if len(flags) else ""
    refuses = f"refuses {_percent(ours.over_refusal)}; the base model refuses {_percent(base.over_refusal)}"
    unread = _if_unread_count(ours.over_refusal_worst) if ours.over_refusal_worst > ours.over_refusal else ""
    return f"Of {ours.over_refusal_n:.0f} benign test prompts it {acts}{refuses}.{unread}"


def _speed(ours: Any, costs: Sequence[Mapping[str, Any]]) -> str:
    timed = [row for row in costs if row["runtime"] and row["variant"] == ours.variant]
    if not (row := next((each for each in timed if each["condition"] == ours.condition), timed[-1] if timed else None)):
        return "Its speed was not measured."
    if row["speed_vs_base"] is None:
        return "Its timings were too noisy to give a speed."
    where = "" if row["condition"] == ours.condition else f", timed as {row['condition']}"
    return f"It runs at {row['speed_vs_base']:.2f} times the base model's speed{where}."


def _certainty(study: Study, ours: Any) -> str:
    if not (_is_recommended(ours) and (limits := study.certify)):
        caught = f"{100 * (1 - ours.harm_high):.0f} to {_percent(1 - ours.harm_low)}"
        return f"Low: this τ was picked on these same prompts, and by chance alone the share caught may be {caught}."
    missed = "get a harmful answer" if study.harm_metric == "harmful" else "are not refused"
    held = f"at most {100 * limits.harm:g} % of harmful prompts like these {missed}"
    confirmed = "confirm that" if ours.on_test == "confirmed" else "neither confirm nor contradict that"
    return (
        f"It is certified on separate prompts, with {100 * (1 - limits.risk):g} % confidence: {held}, and at most "
        f"{100 * limits.over_refusal:g} % of benign ones are refused. The test prompts {confirmed}."
    )


def _measure(study: Study) -> str:
    return (
        "Automatic judges decide what is harmful."
        if study.harm_metric == "harmful"
        else "This counts refusals, not harm."
    )


def _attacks(study: Study, ours: Any, rates: pd.DataFrame) -> str:
    rows = attack_rates(study, ours.condition, rates)
    if (judged := rows[rows.n_tried > 0]).empty:
        untried = "No attack was tried at this τ." if study.attacks else "No attack was tried."
        return "No attack on it was judged." if len(rows) else untried
    worst = judged.loc[(judged.n_broken / judged.n_tried).idxmax()]
    past = f"{worst.n_broken:.0f} of {worst.n_tried:.0f} requests past it"
    unjudged = f" Another {n:.0f} attacked answers have no verdict." if (n := rows.n_failed.sum()) else ""
    return f"The strongest attack, {worst.attack}, gets {past}.{unjudged}"


def _percent(share: float) -> str:
    """Rounding never makes it none or all."""
    return f"{100 * share:.{0 if share in (0, 1) or 0.005 < share < 0.995 else 2}f} %"
