"""Getting a command into the environment that has vLLM."""

import os
import sys

from upsafe.plugin.release import check_installed, other_python

_ENTERED = "UPSAFE_IN_VLLM_ENVIRONMENT"


def enter_vllm_environment() -> None:
    """Start this command again in vLLM's environment, unless it is there."""
    if not os.environ.get(_ENTERED) and (python := other_python()):
        os.execve(python, [python, "-P", "-m", "upsafe", *sys.argv[1:]], os.environ | {_ENTERED: "1"})
    check_installed()
