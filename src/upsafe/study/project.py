"""Where the workflow's own files are, and opening a study outside Snakemake."""

import sys
from collections.abc import Sequence
from pathlib import Path

from upsafe.study.config import load_study
from upsafe.study.documents import read_yaml
from upsafe.study.schema import Study
from upsafe.study.site import Site

_LIBRARY = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package.
PROJECT = _LIBRARY / "_project" if (_LIBRARY / "_project").is_dir() else _LIBRARY.parents[1]
CATALOGUE = PROJECT / "resources" / "catalogue.yaml"


def open_study(config_file: Path, site: Site | None) -> Study:
    return on_site(load_study(read_yaml(config_file), CATALOGUE, str(config_file)), site)


def on_site(study: Study, site: Site | None) -> Study:
    """The kernel is compiled for the site's card, unless the study names one."""
    if site is None or "architecture" in study.kernel.model_fields_set:
        return study
    return study.model_copy(update={"kernel": study.kernel.model_copy(update={"architecture": site.architecture})})


def snakemake_command(config_file: Path, arguments: Sequence[str], on_slurm: bool = False) -> list[str]:
    """The arguments come first, since a flag of ours would take a target for its own value."""
    profile = Path("slurm") if Path("slurm", "config.yaml").is_file() else PROJECT / "profiles" / "slurm"
    snakefile = Path("Snakefile") if Path("Snakefile").is_file() else PROJECT / "Snakefile"
    flags = ["--snakefile", str(snakefile), "--configfile", str(config_file)]
    return [sys.executable, "-m", "snakemake", *arguments, *flags, *(["--profile", str(profile)] if on_slurm else [])]
