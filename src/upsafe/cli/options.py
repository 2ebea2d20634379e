"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from upsafe.errors import UserError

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
# Takes the further values of `--tau 0 0.5 1`.
MoreTau = Annotated[list[float] | None, typer.Argument(hidden=True, metavar="TAU")]


def taus_given(tau: Sequence[float], more_tau: Sequence[float] | None) -> list[float]:
    taus = list(dict.fromkeys([*tau, *(more_tau or ())]))
    if outside := [value for value in taus if not 0 <= value <= 1]:
        raise UserError(f"--tau must be from 0 to 1, but got {outside[0]:g}")
    return taus
