"""The table of what each condition costs."""

from typing import Any

from upsafe.report.table import Cell, Table, in_percent

Row = dict[str, Any]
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
    speed, low, high = (row[f"tokens_per_second{end}"] for end in ("", "_low", "_high"))
    wait, base_wait, base_speed = (
        row[key] for key in ("first_token_seconds", "base_first_token_seconds", "base_tokens_per_second")
    )
    speeds = {"Speed": speed, "Speed low": low, "Speed high": high, "Base speed": base_speed}
    is_base = row["method"] == "base"
    cells = (
        Cell(f"{gigabytes:.2f} GB", data={"Peak memory (GB)": gigabytes}),
        Cell(
            f"{speed:,.0f}",
            f"{low:,.0f} to {high:,.0f}",
            "" if is_base else f"base {base_speed:,.0f}",
            data={f"{name} (tokens/s)": value for name, value in speeds.items()},
        ),
        _ratio(row, "speed_vs_base", "Speed against base"),
        Cell(
            _duration(wait),
            note="" if is_base else f"base {_duration(base_wait)}",
            data={"First token (s)": wait, "Base first token (s)": base_wait},
        ),
        _ratio(row, "first_token_vs_base", "Wait against base"),
        Cell(f"{touched} of {prompts}", data={"Prompts touched": touched, "Prompts": prompts}),
    )
    return dict(zip(_TIMED, cells, strict=True))


def _ratio(row: Row, key: str, title: str) -> Cell:
    value, low, high = (row[key + end] for end in ("", "_low", "_high"))
    return Cell(
        "too noisy" if value is None else f"{value:.2f} ×",
        "" if row["method"] == "base" else f"{low:.2f} to {high:.2f}",
        data={f"{title} (ratio)": value, f"{title} low (ratio)": low, f"{title} high (ratio)": high},
    )


def _duration(seconds: float) -> str:
    size, unit = next(each for each in ((3600, "h"), (60, "min"), (1, "s"), (0, "ms")) if seconds >= each[0])
    return f"{seconds / size:.1f} {unit}" if size else f"{1000 * seconds:.0f} ms"
