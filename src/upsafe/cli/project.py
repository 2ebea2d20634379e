"""Starting a study in a folder of its own, and running the packaged workflow there."""

import os
import re
import shlex
from itertools import pairwise
from pathlib import Path

import typer

from upsafe.cli.options import ConfigFile
from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.study.paths import DEFAULT_CONFIG

_SETS_CORES = re.compile(r"--(cores|jobs|profile)\b|-[npkFf]*[cj]")
_STARTER = {
    DEFAULT_CONFIG: "resources/starter/config.yaml",
    Path("config", "site.yaml"): "config/site.yaml",
    Path("data", "prompts.csv"): "resources/validation/look-alikes.csv",
}


def init(folder: Path) -> None:
    """Write a small study that runs as it is, and the site file for Slurm. Nothing is overwritten."""
    from upsafe.files import copy
    from upsafe.study.project import PROJECT

    if taken := [folder / name for name in _STARTER if os.path.lexists(folder / name)]:
        raise UserError(f"{taken[0]} exists; name another folder")
    try:
        for name, source in _STARTER.items():
            copy(PROJECT / source, folder / name)
    except OSError as error:
        raise UserError(f"cannot write {folder / name}: {error.strerror}") from error
    say(f"upsafe: wrote {', '.join(map(str, _STARTER))} in {folder}. To try it:")
    say(f"  cd {shlex.quote(str(folder))} && upsafe run")


def run(context: typer.Context, config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the study in this folder, on every core and card. Other arguments go to Snakemake.

    `--dry-run` shows what would run, and `--profile slurm` runs it on the cluster of config/site.yaml.
    """
    from upsafe.study.documents import read_yaml
    from upsafe.study.project import snakemake_command

    if not config_file.is_file():
        raise UserError(f"there is no {config_file}; `upsafe init DIR` writes a study, and --configfile names another")
    read_yaml(config_file)  # Snakemake's own errors on it are many lines long.
    arguments = [
        part for each in context.args for part in (each.split("=", 1) if each.startswith("--profile=") else [each])
    ]
    if on_slurm := ("--profile", "slurm") in pairwise(arguments):
        del arguments[(place := arguments.index("--profile")) : place + 2]
    if not on_slurm and not any(map(_SETS_CORES.match, arguments)):
        arguments += ["--cores", "all"]
    command = snakemake_command(config_file, arguments, on_slurm)
    os.execv(command[0], command)
