from pathlib import Path
from typing import Annotated

import typer

from upsafe.cli.options import BatchSize, Columns, Device, Dtype, MoreTau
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
from upsafe.errors import UserError
from upsafe.progress import say


def rebase(
    bundle: Path,
    model: Annotated[str, typer.Argument(help="A folder or hub id: the bundle's base model, trained further.")],
    file: Annotated[Path | None, typer.Argument(help="Benign prompts to recalibrate a SafeStart bundle on.")] = None,
    more_tau: MoreTau = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The new bundle's folder. [default: ./BUNDLE-rebased]")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of a hub model. [default: its latest commit]")] = None,
    keep_thresholds: Annotated[bool, typer.Option("--keep-thresholds", help="Do not recalibrate.")] = False,
    tau: ServedTau = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    max_new_tokens: Length = None,
    batch_size: BatchSize = BATCH_SIZE,
    device: Device = "auto",
    dtype: Dtype = "auto",
    column: Columns = None,
) -> None:
    """Put a bundle on a further-trained copy of its base model, and recalibrate it there.

    Writes a new bundle, and prints its folder. Nothing is trained.
    """
    taus, out = served_taus(tau, more_tau), new_folder(out, bundle, "rebased")
    if file and keep_thresholds:
        raise UserError("give a file to recalibrate on, or --keep-thresholds, but not both")

    from upsafe.data.records import ANY_LABELS
    from upsafe.files import atomic_folder
    from upsafe.model.base import identify
    from upsafe.model.bundle import Bundle
    from upsafe.model.chat_settings import chosen_by_the_user
    from upsafe.model.runtime import Runtime
    from upsafe.model.sharing import save_for_sharing

    opened = Bundle.find(bundle)
    if opened.calibration and not (file or keep_thresholds):
        raise UserError("name a file of benign prompts to recalibrate on, or give --keep-thresholds")
    if file and not opened.calibration:
        raise UserError(f"{bundle} has the method {opened.method}, which has no thresholds; leave the file out")
    reading = file and read_quietly(file, column, needs=(ANY_LABELS,))
    moved = opened.moved_to(identify(model, revision).with_chat(chosen_by_the_user(opened.base.chat)))
    if file and reading:
        sampling = {"temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
        Traffic(file, reading, taus, sampling, batch_size).calibrate(moved, None, Runtime.choose(device, dtype), out)
    else:
        with atomic_folder(out) as folder:
            save_for_sharing(moved, folder)
        say("warning: nothing was recalibrated, so each τ may do more or less on this model than it did before")
    say_uncertified(opened)
    print(out)
