from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from upsafe.backends.backend import Decoding
from upsafe.backends.batches import requests
from upsafe.cli.options import Base, BatchSize, Columns, Device, Dtype, MoreTau, taus_given
from upsafe.cli.output import print_json
from upsafe.cli.reading import read_file
from upsafe.progress import Progress, say

_DEFAULTS = Decoding()


def generate(
    bundle: Path,
    file: Path,
    tau: Annotated[list[float], typer.Option(help="A safety temperature from 0 to 1. Give several to compare them.")],
    more_tau: MoreTau = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = _DEFAULTS.max_new_tokens,
    batch_size: BatchSize = _DEFAULTS.batch_size,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Answer a file's prompts greedily at each τ, as JSON Lines. A `prefill` column starts the answer."""
    taus = taus_given(tau, more_tau)
    records = read_file(file, column, needs=("prompt",)).records

    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.find(bundle)
    decoding = Decoding(max_new_tokens=max_new_tokens)
    if opened.calibration and any(taus):
        opened.calibration.check_serves(taus)
        for departure in opened.calibration.departures(decoding, [record.prefill for record in records]):
            say(f"upsafe: warning: {departure}")
    backend = TransformersBackend(opened.base_folder(base), Runtime.choose(device, dtype), decoding, opened)
    progress = Progress("generate", len(records) * len(taus), "rows")
    for start in range(0, len(records), batch_size):
        # The same batch at every τ, or rounding would pass for an effect.
        batch = records[start : start + batch_size]
        asking = requests(list(map(vars, batch)), decoding, seed=0)
        by_tau = [backend.generate([replace(each, tau=value) for each in asking]) for value in taus]
        for record, *responses in zip(batch, *by_tau, strict=True):
            asked = {"prompt_id": record.prompt_id, "prompt": record.prompt}
            asked |= {"prefill": record.prefill} if record.prefill else {}
            for value, response in zip(taus, responses, strict=True):
                print_json({**asked, "tau": value, **vars(response)})
        progress.advance(len(batch) * len(taus))
