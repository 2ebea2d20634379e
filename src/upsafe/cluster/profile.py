"""Taking up the site file. The Slurm profile does so, which is before Snakemake makes its own cache."""

import os
from pathlib import Path

from upsafe.errors import UserError, exit_on_user_error
from upsafe.study.paths import RESULTS
from upsafe.study.site import SITE_FILE, SITE_VARIABLE, Site, load_site


def activate() -> Site:
    """Make the site this process's and its children's, with results and every cache under its storage."""
    with exit_on_user_error():
        site = load_site(SITE_FILE)
        try:
            site.caches_folder.mkdir(parents=True, exist_ok=True)
            site.results_folder.mkdir(exist_ok=True)
            # A link keeps every path in the docs, and in Snakemake's records, the same on every site.
            if not os.path.lexists(RESULTS):
                RESULTS.symlink_to(site.results_folder)
        except OSError as error:
            raise UserError(f"{SITE_FILE}: storage: cannot write {error.filename}: {error.strerror}") from error
    os.environ[SITE_VARIABLE] = site.model_dump_json()
    # Snakemake's plugin would wait for ever on a job in a hidden partition.
    os.environ["SQUEUE_ALL"] = "1"
    _redirect_caches(site.caches_folder)
    return site


def _redirect_caches(caches: Path) -> None:
    if "HF_HOME" not in os.environ:
        # The token from `hf auth login` would otherwise be looked for under the new cache.
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ.setdefault("HF_TOKEN_PATH", str(usual / "huggingface" / "token"))
    folders = {
        "XDG_CACHE_HOME": caches,
        # These take no notice of the first.
        "TRITON_HOME": caches,
        "FLASHINFER_WORKSPACE_BASE": caches,
        "CUDA_CACHE_PATH": caches / "cuda",
        "MPLCONFIGDIR": caches / "matplotlib",
        "VLLM_CONFIG_ROOT": caches / "vllm",
        "CONDA_PKGS_DIRS": caches / "conda",
    }
    os.environ.update({name: str(folder) for name, folder in folders.items()})
