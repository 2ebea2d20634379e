from pathlib import Path
from typing import Annotated

import typer

from upsafe.cli.options import Base, BatchSize, Columns, Device, Dtype, MoreTau
from upsafe.cli.reading import read_quietly
from upsafe.cli.traffic import (
    BATCH_SIZE,
    Length,
    ServedTau,
    Temperature,
    TopP,
    Traffic,
    new_folder,
    say_uncertified,
    served_taus,
)


def calibrate(
    bundle: Path,
    file: Path,
    more_tau: MoreTau = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The new bundle's folder. [default: ./BUNDLE-calibrated]")
    ] = None,
    tau: ServedTau = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    max_new_tokens: Length = None,
    batch_size: BatchSize = BATCH_SIZE,
    base: Base = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Fit a SafeStart bundle's thresholds to your own benign prompts, without training.

    Writes a new bundle, and prints its folder. Give the sampling that the traffic will use.
    """
    taus, out = served_taus(tau, more_tau), new_folder(out, bundle, "calibrated")

    from upsafe.data.records import ANY_LABELS

    sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
    traffic = Traffic(file, read_quietly(file, column, needs=(ANY_LABELS,)), taus, sampling, batch_size)

    from upsafe.model.bundle import Bundle
    from upsafe.model.runtime import Runtime

    opened = Bundle.find(bundle)
    traffic.calibrate(opened, base, Runtime.choose(device, dtype), out)
    say_uncertified(opened)
    print(out)
