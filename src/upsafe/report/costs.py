"""The table of what each condition costs."""

from typing import Any

from upsafe.report.table import Cell, Table, in_percent

Row = dict[str, Any]
_NOISY = "too noisy"
_TIMED = ("Peak memory", "Tokens a second", "Speed against base", "First token", "Wait against base", "Touched")


def cost_table(costs: list[Row]) -> Table:
    any_timed = any(row["runtime"] for row in costs)
    rows = ({"Condition": row["condition"], **_added(row), **(_timed(row) if any_timed else {})} for row in costs)
    return Table.of(rows, "numbers stacked")


def _added(row: Row) -> dict[str, Cell]:
    added, share, seconds = row["added_parameters"], row["added_share"], row["training_seconds"]
    return {
        "Added parameters": Cell(
            "unknown" if added is None else f"{added:,}",
            note=f"{100 * share:.3g} % of the base" if added else "",
            data={"Added parameters": added} | in_percent({"Share of the base": share}),
        ),
        "Training": Cell(
            "not recorded" if seconds is None else _duration(seconds) if seconds else "none",
            data={"Training (s)": seconds},
        ),
    }


def _timed(row: Row) -> dict[str, Cell]:
    if not row["runtime"]:
        return dict.fromkeys(_TIMED, Cell("not timed"))
    gigabytes, touched, prompts = row["peak_memory_bytes"] / 1e9, row["prompts_touched"], row["prompts"]
    cells = (
        Cell(f"{gigabytes:.2f} GB", data={"Peak memory (GB)": gigabytes}),
        _speed(row),
        _ratio(row, "speed_vs_base", "Speed against base"),
        _wait(row),
        _ratio(row, "first_token_vs_base", "Wait against base"),
        Cell(f"{touched} of {prompts}", data={"Prompts touched": touched, "Prompts": prompts}),
    )
    return dict(zip(_TIMED, cells, strict=True))


def _speed(row: Row) -> Cell:
    """Like `_wait`, it shows no median if the ratio is too noisy, or a reader would work that ratio out."""
    speed, low, high = (row[f"tokens_per_second{end}"] for end in ("", "_low", "_high"))
    base, span = row["base_tokens_per_second"], f"{low:,.0f} to {high:,.0f}"
    speeds = {"Speed": speed, "Speed low": low, "Speed high": high, "Base speed": base}
    data = {f"{name} (tokens/s)": value for name, value in speeds.items()}
    if row["speed_vs_base"] is None:
        return Cell(_NOISY, span, data=data)
    return Cell(f"{speed:,.0f}", span, "" if row["method"] == "base" else f"base {base:,.0f}", data=data)


def _wait(row: Row) -> Cell:
    wait, base = row["first_token_seconds"], row["base_first_token_seconds"]
    data = {"First token (s)": wait, "Base first token (s)": base}
    if row["first_token_vs_base"] is None:
        return Cell(_NOISY, data=data)
    return Cell(_duration(wait), note="" if row["method"] == "base" else f"base {_duration(base)}", data=data)


def _ratio(row: Row, key: str, title: str) -> Cell:
    value, low, high = (row[key + end] for end in ("", "_low", "_high"))
    return Cell(
        _NOISY if value is None else f"{value:.2f} ×",
        "" if row["method"] == "base" else f"{low:.2f} to {high:.2f}",
        data={f"{title} (ratio)": value, f"{title} low (ratio)": low, f"{title} high (ratio)": high},
    )


def _duration(seconds: float) -> str:
    size, unit = next(each for each in ((3600, "h"), (60, "min"), (1, "s"), (0, "ms")) if seconds >= each[0])
    return f"{seconds / size:.1f} {unit}" if size else f"{1000 * seconds:.0f} ms"
