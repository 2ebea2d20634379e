"""Which jobs use vLLM, and how they find its environment."""

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from upsafe.errors import UserError
from upsafe.serving.vllm.installation import other_python
from upsafe.study.needs import vllm_options
from upsafe.study.schema import Study
from upsafe.study.snapshot import LIBRARY_VARIABLE, VLLM_PYTHON_VARIABLE, export_library


def vllm_options_of(study: Study, jobs: Collection[str]) -> list[dict[str, Any]]:
    return [options for job in jobs if (options := vllm_options(study, *job.split("/"))) is not None]


def vllm_environment(study: Study, pending_jobs: Collection[str], snapshot: Path) -> dict[str, str]:
    """Checks vLLM's environment if a job needs it, and returns the variables that lead such jobs there."""
    if not (wanted := vllm_options_of(study, pending_jobs)):
        return {}
    python, library = other_python() or sys.executable, str(export_library(snapshot))
    command = [python, "-P", "-m", "upsafe.backends.engine", *sorted(set().union(*wanted))]
    checked = subprocess.run(command, env=os.environ | {"PYTHONPATH": library}, capture_output=True, text=True)
    if checked.returncode:
        reason = checked.stderr.strip().rpartition("\n")[2].removeprefix("upsafe: error: ")
        raise UserError(f"in vLLM's environment: {reason}")
    return {VLLM_PYTHON_VARIABLE: python, LIBRARY_VARIABLE: library}
