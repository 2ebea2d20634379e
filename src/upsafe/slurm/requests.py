"""What a job asks Slurm for: its estimate with a margin, raised on each retry, within the site's caps."""

import math
from dataclasses import dataclass
from typing import Self

from upsafe.steps.estimates import GB, Estimate
from upsafe.study.site import Site

_START_MINUTES, _TIME_MARGIN, _MEMORY_MARGIN = 10, 2, 1.25

_TIME_GROWTH, _MEMORY_GROWTH = 2, 1.5

_LIGHT_JOB_SECONDS = 600


@dataclass(frozen=True)
class SlurmRequest:
    """The fields are named as Snakemake's Slurm plugin names its resources, apart from `threads`."""

    threads: int
    mem_mb: int
    runtime: int
    slurm_account: str | None
    slurm_partition: str | None
    qos: str | None
    # A GRES is per node. With `gpu` Slurm could spread the GPUs over nodes, and `tasks` would run the job once per GPU.
    gres: str | None
    constraint: str | None

    @classmethod
    def of(cls, estimate: Estimate, site: Site, attempt: int = 1) -> Self:
        minutes = (_START_MINUTES + _TIME_MARGIN * estimate.seconds / 60) * _TIME_GROWTH ** (attempt - 1)
        gigabytes = math.ceil(_MEMORY_MARGIN * estimate.host_bytes / GB) * _MEMORY_GROWTH ** (attempt - 1)
        gpus = estimate.gpus
        return cls(
            site.cpus_per_card * max(gpus, 1) if gpus or estimate.seconds > _LIGHT_JOB_SECONDS else 1,
            round(1000 * min(gigabytes, site.max_memory_gb)),
            min(math.ceil(minutes), round(60 * site.max_hours)),
            site.account,
            site.gpu_partition if gpus else site.cpu_partition,
            (site.gpu_qos or site.qos) if gpus else site.qos,
            f"{site.gres}:{gpus}" if gpus else None,
            site.constraint if gpus else None,
        )

    def flags(self) -> list[str]:
        """For sbatch, where it is called without Snakemake."""
        values = {
            "cpus-per-task": self.threads,
            "mem": self.mem_mb,
            "time": self.runtime,
            "account": self.slurm_account,
            "partition": self.slurm_partition,
            "qos": self.qos,
            "gres": self.gres,
            "constraint": self.constraint,
        }
        return [f"--{flag}={value}" for flag, value in values.items() if value]
