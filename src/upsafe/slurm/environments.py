"""The jobs' environments: built from `envs/` under the site's storage, with no root and no conda."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from upsafe.errors import UserError
from upsafe.files import write_text
from upsafe.hashing import digest
from upsafe.progress import say
from upsafe.study.documents import read_yaml
from upsafe.study.site import Site

# The size of an environment with its CUDA libraries. The installer's cache links to the same files.
BYTES_EACH = 10e9


class Environment:
    """Its folder is named after its pins, so an upgrade builds a new one beside that of the jobs now running."""

    def __init__(self, description: Path, site: Site) -> None:
        self._description = description
        self._pins = next(each["pip"] for each in read_yaml(description)["dependencies"] if isinstance(each, dict))
        key = digest(self._pins, os.path.realpath(sys.executable))[:12]
        self._folder = site.environments_folder / f"{description.stem}-{key}"

    @property
    def is_built(self) -> bool:
        return (self._folder / ".installed").is_file()

    def python(self) -> str:
        """The environment's Python. The environment is built first if necessary."""
        python = str(self._folder / "bin" / "python")
        if not self.is_built:
            say(f"upsafe: building {self._folder} from {self._description.name}")
            self._uv("venv", "--allow-existing", "--python", sys.executable, str(self._folder))
            self._uv("pip", "install", "--python", python, "--compile-bytecode", *self._pins)
            (self._folder / ".installed").touch()
        return python

    def _uv(self, *arguments: str) -> None:
        run = subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], capture_output=True, text=True)
        if run.returncode:
            hint = "with a network, run `snakemake download --profile slurm`"
            raise UserError(f"cannot build {self._folder} ({run.stderr[-500:]}); {hint}")


def write_job_python(path: Path, python: str, site: Site) -> Path:
    """Write a wrapper for Python that loads the site's modules and variables. Its errors go to the job's log."""
    lines = ["#!/usr/bin/env bash", f"python=$(command -v {shlex.quote(python)})"]
    if site.modules:
        # `module` is a shell function, which does not always reach a job.
        lines += ["type module &>/dev/null || . /etc/profile", f"module load {shlex.join(site.modules)} || exit"]
    variables = {"HF_HUB_OFFLINE": "1", **site.variables}
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    write_text(path, "\n".join([*lines, 'exec "$python" "$@"', ""]))
    path.chmod(0o755)
    return path.resolve()
