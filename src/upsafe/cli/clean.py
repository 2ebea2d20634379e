import shutil
import sys
from typing import Annotated

import typer
from tqdm import tqdm

from upsafe.errors import UserError
from upsafe.progress import say


def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="List it, and delete nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete it without asking.")] = False,
) -> None:
    """Delete the stored work under results/ that no study uses, and list it."""
    from upsafe.stages.clean import size_in_bytes, unused
    from upsafe.study.paths import RESULTS

    paths = unused(RESULTS)
    summary = f"{len(paths)} unused entries, {tqdm.format_sizeof(sum(map(size_in_bytes, paths)), 'B')}"
    for path in paths:
        print(path)
    if dry_run or not paths:
        say(f"found {summary}" if paths else "nothing to clean")
        return
    if not (yes or sys.stdin.isatty()):
        raise UserError(f"found {summary}, and deleted nothing: there is no terminal to ask on; pass --yes")
    if not yes:
        typer.confirm(f"Delete {summary}?", abort=True, err=True)
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    say(f"deleted {summary}")
