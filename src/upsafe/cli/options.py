"""Options, input and output that several commands share."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.settings import unknown

if TYPE_CHECKING:
    from upsafe.data.records import Reading
    from upsafe.model.bundle import Bundle


ConfigFile = Annotated[Path, typer.Option("--configfile", help="The study.")]

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="The column that holds a field, such as prompt=Goal."),
]

Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes a GPU if there is one.")]

Dtype = Annotated[Literal["auto", "bfloat16", "float32"], typer.Option(help="auto is bfloat16 where fast.")]

Base = Annotated[Path | None, typer.Option(help="A folder with a copy of the bundle's base model.")]

BatchSize = Annotated[int, typer.Option(min=1, help="Prompts answered together.")]

Temperature = Annotated[float, typer.Option(min=0, max=100, help="Of sampling. 0 is greedy.")]

TopP = Annotated[float, typer.Option(min=1e-6, max=1)]

Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]

# Takes the further values of `--tau 0 0.5 1`.
MoreTau = Annotated[list[float] | None, typer.Argument(hidden=True, metavar="TAU")]


def taus_given(tau: Sequence[float], more_tau: Sequence[float] | None) -> list[float]:
    taus = list(dict.fromkeys([*tau, *(more_tau or ())]))
    if outside := [value for value in taus if not 0 <= value <= 1]:
        raise UserError(f"--tau must be from 0 to 1, but got {outside[0]:g}")
    return taus


def print_json(value: Mapping[str, object]) -> None:
    # ASCII only, so that text from a model or a file cannot send escape codes to the terminal or break the line.
    print(json.dumps(value, allow_nan=False), flush=True)


def print_result(result: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    width = max(map(len, result))
    for name, value in result.items():
        text = f"{value:.4g}" if isinstance(value, float) else "undefined" if value is None else value
        print(f"{name:<{width}}  {text}")


def column_mapping(options: Sequence[str] | None, fields: Sequence[str]) -> dict[str, list[str]]:
    mapping: dict[str, list[str]] = {}
    for option in options or ():
        field, equals, column = option.partition("=")
        if not equals:
            raise UserError(f"--column takes FIELD=NAME, such as prompt=Goal, but got {option!r}")
        if field not in fields:
            raise UserError(f"--column: {unknown('field', field, fields)}")
        mapping.setdefault(field, []).extend(filter(None, [column]))
    return mapping


def find_bundle(name: Path) -> "Bundle":
    from upsafe.model.bundle import Bundle

    bundle = Bundle.find(name)
    if warning := bundle.migration_warning:
        say(f"upsafe: warning: {warning}")
    return bundle


def read_quietly(path: Path, columns: Sequence[str] | None, needs: tuple[str, ...]) -> "Reading":
    from upsafe.data.records import FIELDS, read_records
    from upsafe.data.source import Layout

    reading = read_records(path, Layout.model_validate({"columns": column_mapping(columns, FIELDS)}), needs=needs)
    if reading.conversations:
        say(f"{reading.conversations} records have a system prompt or earlier turns")
    return reading


def read_file(path: Path, columns: Sequence[str] | None, needs: tuple[str, ...] = ()) -> "Reading":
    from upsafe.data.records import describe_counts

    reading = read_quietly(path, columns, needs)
    if reading.left_out:
        say(f"{len(reading.records)} records; rows left out: {describe_counts(reading.left_out)}")
    return reading
