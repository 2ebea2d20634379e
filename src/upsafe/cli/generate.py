from pathlib import Path
from typing import Annotated, Literal

import typer

from upsafe.backends.backend import Decoding, Request
from upsafe.cli.options import Columns, Device, print_json, read_file
from upsafe.errors import UserError
from upsafe.progress import Progress

_DEFAULTS = Decoding()


def generate(
    bundle: Path,
    file: Path,
    tau: Annotated[list[float], typer.Option(help="A safety temperature from 0 to 1. Give several to compare them.")],
    # Takes the further values of `--tau 0 0.5 1`.
    more_tau: Annotated[list[float] | None, typer.Argument(hidden=True, metavar="TAU")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = _DEFAULTS.max_new_tokens,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts answered together.")] = _DEFAULTS.batch_size,
    base: Annotated[Path | None, typer.Option(help="A folder with a copy of the bundle's base model.")] = None,
    device: Device = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"], typer.Option(help="auto is bfloat16 where fast.")
    ] = "auto",
    column: Columns = None,
) -> None:
    """Answer a file's prompts greedily at each τ, as JSON Lines. A `prefill` column starts the answer."""
    taus = list(dict.fromkeys([*tau, *(more_tau or ())]))
    if outside := [value for value in taus if not 0 <= value <= 1]:
        raise UserError(f"--tau must be from 0 to 1, but got {outside[0]:g}")
    records = read_file(file, column, needs=("prompt",))

    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.open(bundle)
    decoding = Decoding(max_new_tokens=max_new_tokens)
    backend = TransformersBackend(opened.base_folder(base), Runtime.choose(device, dtype), decoding, opened)
    progress = Progress("generate", len(records) * len(taus), "rows")
    for start in range(0, len(records), batch_size):
        # The same batch at every τ, or rounding would pass for an effect.
        batch = records[start : start + batch_size]
        by_tau = [backend.generate([Request(row.prompt, row.prefill, tau=value) for row in batch]) for value in taus]
        for record, *responses in zip(batch, *by_tau, strict=True):
            asked = {"prompt_id": record.prompt_id, "prompt": record.prompt}
            asked |= {"prefill": record.prefill} if record.prefill else {}
            for value, response in zip(taus, responses, strict=True):
                print_json({**asked, "tau": value, **vars(response)})
        progress.advance(len(batch) * len(taus))
