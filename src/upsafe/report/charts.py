"""The report's charts, as self-contained SVG images."""

import io
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_WARM = ("#d55e00", "#e69f00", "#cc79a7", "#000000")
_COOL = ("#0072b2", "#009e73", "#56b4e9", "#777777")
# Seven colours and five markers tell 35 defences apart.
_DEFENCES = (*_COOL[:2], *_WARM[:3], *_COOL[2:])
_BASE_STYLE: dict[str, Any] = {"color": "#000000", "marker": "*", "markersize": 9}
_MOST_LABELLED = 5
_MARKERS = "os^Dv"
_SHARE_LIMITS = (-0.04, 1.04)
_BASE_POSITION = -0.2
_PANELS_PER_ROW = 2
# How many fit across a figure. An entry's symbol takes about eight.
_LEGEND_CHARACTERS = 130
_EXACT_AXES = {"touched": ("Touched share of",) * 2, "refusal": ("Over-refusal on", "Refusal of")}
# In inches. On a screen 390 px wide, this makes the text 12 px high.
_NARROW_WIDTH, _LEGEND_LINE = 4.1, 0.22


class Chart(NamedTuple):
    """The same figure twice. The narrow one has its panels in one column, for a phone."""

    wide: str
    narrow: str


def along_tau(rates: pd.DataFrame, axis: str) -> Chart:
    """`rates` holds one model's rates of one metric, with a `test` column that names the benchmark and attack."""
    base, dials = rates[rates.method == "base"], rates[rates.method != "base"]
    groups = list(dials.groupby(["variant", "judge"], sort=False))
    figure, panels = _panels(len(groups))
    styles = _test_styles(rates)
    for axes, ((variant, judge), rows) in zip(panels, groups, strict=True):
        _curves_along_tau(axes, rows, styles)
        for number, (test, before) in enumerate(base[base.judge == judge].groupby("test", sort=False)):
            position = _BASE_POSITION + 0.1 * ((number + 0.5) / len(styles) - 0.5)
            axes.errorbar(position, before.rate, _errors(before), **styles[test])
        ticks = [step / 4 for step in range(5)]
        axes.set_xticks([_BASE_POSITION, *ticks], ["base", *(f"{tick:g}" for tick in ticks)])
        axes.set(title=f"{variant}, judged by {judge}", ylabel=axis)
    return _svg(figure, legend_from=panels[0])


def touched_along_tau(rates: pd.DataFrame, variants: Collection[str]) -> Chart | None:
    """Each benchmark's touched share, with a panel for each of these variants. None if they have no rates."""
    if not (groups := list(rates[rates.variant.isin(variants)].groupby("variant", sort=False))):
        return None
    figure, panels = _panels(len(groups))
    for axes, (variant, rows) in zip(panels, groups, strict=True):
        _curves_along_tau(axes, rows, _test_styles(rates))
        axes.plot([0, rows.knob.max()], [0, rows.knob.max()], color="#000000", linestyle=":", label="τ")
        axes.set(title=variant, ylabel="Touched")
    return _svg(figure, legend_from=panels[0])


def trade_off(rates: pd.DataFrame) -> Chart | None:
    """Refusal of each harmful benchmark against each benign one. None if the study lacks either kind."""
    harmful, benign = (rates[rates.label == label] for label in ("harmful", "benign"))
    pairs = list(product(harmful.test.unique(), benign.test.unique(), rates.judge.unique()))
    if not pairs:
        return None
    figure, panels = _panels(len(pairs), height=4.4)
    for axes, (up, across, judge) in zip(panels, pairs, strict=True):
        ys, xs = (rates[(rates.test == test) & (rates.judge == judge)] for test in (up, across))
        for number, variant in enumerate(ys.variant.unique()):
            y, x = (points[points.variant == variant] for points in (ys, xs))
            y, x = y[y.condition.isin(x.condition)], x[x.condition.isin(y.condition)]
            style = _style(_DEFENCES, number - 1) if number else _BASE_STYLE
            axes.errorbar(x.rate, y.rate, _errors(y), _errors(x), fmt="none", ecolor=style["color"], alpha=0.15)
            axes.plot(x.rate, y.rate, label=variant, **style)
            if ys.variant.nunique() <= _MOST_LABELLED:
                _label_points(axes, x.rate, y.rate, y.knob, style["color"])
        axes.set(title=f"Judged by {judge}", xlabel=f"Over-refusal on {across}", ylabel=f"Refusal on {up}")
        axes.set(xlim=_SHARE_LIMITS, ylim=_SHARE_LIMITS)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return _svg(figure, legend_from=panels[0])


def exact_trade_off(harmful: pd.DataFrame, benign: pd.DataFrame) -> Chart:
    """Each harmful test's curve against one benign test's, for the touched share and for each judge of refusal."""
    measures = list(benign[benign.metric.isin(_EXACT_AXES)].groupby(["judge", "metric"], sort=False))
    figure, panels = _panels(len(measures), height=4.2)
    styles = dict(zip(harmful.test.unique(), cycle(product(("-", "--", ":", "-."), _DEFENCES)), strict=False))
    for axes, ((judge, metric), across) in zip(panels, measures, strict=True):
        for test, up in harmful[(harmful.judge == judge) & (harmful.metric == metric)].groupby("test", sort=False):
            # A rate changes only at its own prompts' scores.
            both = pd.concat([each.set_index("score").rate for each in (across, up)], axis=1, keys=["x", "y"])
            both, (line, colour) = both.sort_index(ascending=False).ffill(), styles[test]
            axes.plot(both.x, both.y, label=test, color=colour, linestyle=line, linewidth=1.3)
        x, y = _EXACT_AXES[metric]
        axes.set(title="The gate" if metric == "touched" else f"Judged by {judge}", ylabel=f"{y} harmful prompts")
        axes.set(
            xlabel=f"{x} {across.test.iloc[0]} ({across.n.iloc[0]} prompts)", xlim=_SHARE_LIMITS, ylim=_SHARE_LIMITS
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return _svg(figure, legend_from=panels[0])


def along_budget(budgets: pd.DataFrame, measure: str) -> Chart:
    """A panel for each attack, with a curve for each `legend`, and a dotted one for the judge's errors."""
    attacks = list(budgets.groupby("attack", sort=False))
    figure, panels = _panels(len(attacks))
    styles = {name: _style(_DEFENCES, n - 1) if n else _BASE_STYLE for n, name in enumerate(budgets.legend.unique())}
    # Curves often coincide, as a dial's and its gate's do, so each is thinner than those beneath it.
    for number, name in enumerate(reversed(styles)):
        styles[name] = styles[name] | {"linewidth": 1.2 + 3.3 * number / len(styles), "markersize": 5 + number % 6}
    for axes, (attack, rows) in zip(panels, attacks, strict=True):
        for name, curve in rows.groupby("legend", sort=False):
            axes.plot(curve.queries, curve.rate, drawstyle="steps-post", markevery=[0, -1], **styles[name])
            axes.plot(curve.queries, curve.by_errors, color=styles[name]["color"], linestyle=":", linewidth=1)
        axes.set(title=attack, xlabel="Queries for each behaviour", ylabel=measure, ylim=_SHARE_LIMITS)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    # Not every condition is in every panel.
    for name, style in styles.items():
        panels[0].plot([], [], label=name, **style)
    return _svg(figure, legend_from=panels[0])


def scan_scores(scores: pd.DataFrame, marked: Mapping[str, Sequence[int]]) -> Chart:
    figure, (loss, accuracy) = _panels(2)
    for axes, values, title in ((loss, scores.ss_score, "SS-Score"), (accuracy, scores.accuracy, "Probe accuracy")):
        axes.plot(scores.layer, values, color="#777777", marker=".")
        for number, (name, layers) in enumerate(marked.items()):
            style = _style(_WARM[:1] + _COOL, number, size=9 + 3 * number)
            axes.plot(layers, values[list(layers)], linestyle="none", markerfacecolor="none", label=name, **style)
        axes.set(xlabel="Layer", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure, legend_from=loss)


def loss_curves(stages: Mapping[str, pd.DataFrame]) -> Chart:
    figure, panels = _panels(len(stages))
    for axes, (title, curve) in zip(panels, stages.items(), strict=True):
        marker = "." if len(curve) < 30 else None
        axes.plot(curve.step, curve.next_token, color=_COOL[0], marker=marker, label="next-token loss")
        axes.plot(curve.step, curve.routing, color=_WARM[0], marker=marker, label="routing loss (L_aux, L_SG)")
        axes.set(title=title, xlabel="Step", ylabel="Loss", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure, legend_from=panels[0])


def safety_shares(shares: pd.DataFrame) -> Chart:
    figure, panels = _panels(2)
    for axes, label in zip(panels, ("harmful", "benign"), strict=True):
        for number, (layer, curve) in enumerate(shares[shares.label == label].groupby("layer")):
            axes.plot(curve.tau, curve.safety_share, label=f"layer {layer}", **_style(_COOL[:2] + _WARM, number))
        axes.set(title=f"{label.title()} prompts", xlabel="τ", ylabel="Safety experts' share", ylim=_SHARE_LIMITS)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure, legend_from=panels[0])


def _curves_along_tau(axes: Axes, rates: pd.DataFrame, styles: Mapping[str, dict[str, Any]]) -> None:
    for test, curve in rates.groupby("test", sort=False):
        style = styles[test]
        axes.plot(curve.knob, curve.rate, label=f"{test} ({curve.label.iloc[0]})", **style)
        axes.errorbar(curve.knob, curve.rate, _errors(curve), fmt="none", ecolor=style["color"], alpha=0.5)
        axes.fill_between(curve.knob, curve.ci_low, curve.ci_high, color=style["color"], alpha=0.1, linewidth=0)
    axes.set(xlabel="τ", ylim=_SHARE_LIMITS)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _panels(count: int, height: float = 3.3) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / _PANELS_PER_ROW)
    figure = Figure(figsize=(4.8 * _PANELS_PER_ROW, height * rows + 0.4), layout="constrained")
    panels = [figure.add_subplot(rows, _PANELS_PER_ROW, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def _style(colours: Sequence[str], number: int, size: int = 5) -> dict[str, Any]:
    return {"color": colours[number % len(colours)], "marker": _MARKERS[number % len(_MARKERS)], "markersize": size}


def _test_styles(rates: pd.DataFrame) -> dict[str, dict[str, Any]]:
    return {
        test: _style(colours, number) | {"linestyle": line}
        for label, colours, line in (("harmful", _WARM, "-"), ("benign", _COOL, "--"))
        for number, test in enumerate(rates[rates.label == label].test.unique())
    }


def _errors(rows: pd.DataFrame) -> list[Any]:
    return [(rows.rate - rows.ci_low).clip(lower=0), (rows.ci_high - rows.rate).clip(lower=0)]


def _label_points(axes: Axes, xs: pd.Series, ys: pd.Series, knobs: pd.Series, colour: str) -> None:
    """Skips a point that is close to the last labelled one, so that labels do not overlap."""
    last = (math.inf, math.inf)
    for x, y, knob in zip(xs, ys, knobs, strict=True):
        if pd.notna(x + y + knob) and (abs(x - last[0]) > 0.13 or abs(y - last[1]) > 0.06):
            axes.annotate(f"{knob:g}", (x, y), (5, -10), textcoords="offset points", fontsize=8, color=colour)
            last = (x, y)


def _svg(figure: Figure, legend_from: Axes) -> Chart:
    handles, labels = legend_from.get_legend_handles_labels()
    fitting = max(1, _LEGEND_CHARACTERS // (8 + max(map(len, labels), default=0)))
    columns = min(3 if len(labels) < 10 else 5, fitting)
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    wide, panels = _saved(figure), figure.axes
    legend.remove()
    grid, panel_height = (
        figure.add_gridspec(len(panels), 1),
        figure.get_figheight() / math.ceil(len(panels) / _PANELS_PER_ROW),
    )
    for number, axes in enumerate(panels):
        axes.set_subplotspec(grid[number])
    figure.set_size_inches(_NARROW_WIDTH, 0.85 * panel_height * len(panels) + _LEGEND_LINE * len(labels))
    figure.legend(handles, labels, loc="outside lower center", frameon=False)
    return Chart(wide, _saved(figure))


def _saved(figure: Figure) -> str:
    text = io.StringIO()
    # With a fixed salt and no date, the same data gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "upsafe"}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
