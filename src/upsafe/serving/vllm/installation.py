"""Finding the one vLLM release that the plugin is tested with, and the plugin's names in it. Needs no vLLM."""

import os
import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from upsafe.errors import UserError
from upsafe.model.shape import SPARSE

TESTED = "0.35.0"
_OLDEST_GLIBC = Version("2.31")
PYTHON_VARIABLE = "UPSAFE_VLLM_PYTHON"
_HINT = f"run `make install-vllm`, or set {PYTHON_VARIABLE} to a Python that has vLLM {TESTED}"

ARCHITECTURE = "UpsafeForCausalLM"
SCHEDULER = "upsafe.serving.vllm.scheduler.DialScheduler"
# vLLM chooses how to render a chat by this option.
TOKENIZER_MODE = "upsafe"
# The architectures on which the plugin could not be right, and why.
NOT_ON_VLLM = dict.fromkeys(SPARSE, "the base model is a mixture of experts") | {
    "gemma3_text": "Gemma 3's MLP uses GELU, and the experts' kernels compute SiLU",
    "phi3": "Phi-3 fuses two projections of its MLP, which the experts' kernels need apart",
}


def is_tested(release: str) -> bool:
    """A build for another CUDA, such as `0.35.0+cu129`, has the same Python code."""
    return release.partition("+")[0] == TESTED


def check_installed() -> None:
    try:
        release = version("vllm")
    except PackageNotFoundError as error:
        raise UserError(f"{sys.executable} has no vLLM; {_HINT}") from error
    if not is_tested(release):
        raise UserError(f"vLLM {release} is untested, and upsafe relies on its internals; {_HINT}")


def check_glibc() -> None:
    """One of vLLM's dependencies has no wheel for an older one, and would be built from source."""
    name, release = platform.libc_ver()
    if name == "glibc" and Version(release) < _OLDEST_GLIBC:
        cure = f"install it in a container or a newer system, and set {PYTHON_VARIABLE} to that Python"
        raise UserError(f"vLLM {TESTED} needs glibc {_OLDEST_GLIBC}, and this machine has {release}; {cure}")


def is_available() -> bool:
    return bool(os.environ.get(PYTHON_VARIABLE) or find_spec("vllm") or _beside_this_environment().is_file())


def _beside_this_environment() -> Path:
    return Path(sys.prefix).with_name(".venv-vllm") / "bin" / "python"


def other_python() -> str | None:
    """The interpreter of vLLM's environment. None if it is this one."""
    if not (given := os.environ.get(PYTHON_VARIABLE)) and find_spec("vllm"):
        return None
    # Not resolved: a virtual environment's interpreter is a link to one outside it.
    python = Path(given or _beside_this_environment()).absolute()
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise UserError(f"vLLM needs an environment of its own, and there is no {python}; {_HINT}")
    return None if python == Path(sys.executable) else str(python)


def set_default_variables() -> None:
    # Warm-up would compile that sampler with whichever CUDA toolkit it finds, which may fail.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    # By default vLLM reports usage to its makers, and its processes talk over the machine's outward address.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1") == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
