"""What `upsafe plan` shows: each job's estimate, beside its measured time and memory if it has run on a GPU."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from upsafe.slurm.checks import scratch_at_once, size_problems, time_warnings
from upsafe.slurm.environments import BYTES_EACH
from upsafe.steps.estimates import GB, USABLE_SHARE, Estimate
from upsafe.steps.plan import Plan
from upsafe.steps.workload import Workload
from upsafe.study.site import Site
from upsafe.study.snapshot import JobRecord

_HEADERS = ["rule", "jobs", "GPUs", "GB per GPU", "memory GB", "disk GB", "longest h", "GPU-hours", "on a GPU"]


class Forecast:
    def __init__(self, plan: Plan, site: Site) -> None:
        self._plan, self._site, self._workload = plan, site, Workload(plan.study, plan.paths)
        self._estimates = plan.estimates(site, plan.steps)
        self.jobs = [self._row(job, estimate) for job, estimate in self._estimates.items()]

    def text(self) -> str:
        by_rule = defaultdict(list)
        for row in self.jobs:
            by_rule[row["job"].partition("/")[0]].append(row)
        rows = [[rule, *_summary(jobs)] for rule, jobs in by_rule.items()] + [["all", *_summary(self.jobs)]]
        bases = [f"  {rule}: {max(jobs, key=lambda job: job['card_gb'])['basis']}" for rule, jobs in by_rule.items()]
        return "\n".join(
            [
                f"Study {self._plan.study.name}, from scratch, on GPUs of {self._site.card_memory_gb:g} GB. "
                "GPUs, memory and hours are the largest job's.\n",
                tabulate(rows, _HEADERS, floatfmt=".1f"),
                *self._attacks(),
                f"\n{self._disk()}",
                "\nCalculated for an RTX A6000 at 50 TFLOPS and 500 GB/s, with typical lengths of text:",
                *bases,
                *(f"Assumed: {note}." for note in self._workload.assumptions()),
                *(f"Warning: {warning}." for warning in self._warnings()),
            ]
        )

    def _row(self, job: str, estimate: Estimate) -> dict[str, Any]:
        record = JobRecord.read(self._plan.paths, job)
        measured = None
        if record and record.card and record.fingerprint == self._plan.fingerprints[job]:
            measured = {"card": record.card, "card_gb": record.card_bytes / GB, "hours": record.seconds / 3600}
        return {
            "job": job,
            "cards": estimate.gpus,
            "card_gb": estimate.gpu_bytes / GB,
            "memory_gb": estimate.host_bytes / GB,
            "disk_gb": estimate.disk_bytes / GB,
            "scratch_gb": estimate.scratch_bytes / GB,
            "hours": estimate.seconds / 3600,
            "basis": estimate.basis,
            "measured": measured,
        }

    def _attacks(self) -> Iterator[str]:
        if hours := sum(each.gpus * each.attack_seconds for each in self._estimates.values()) / 3600:
            yield f"\nAdaptive attacks take {hours:.1f} of those GPU-hours."

    def _disk(self) -> str:
        workload = self._workload
        models = sum(2 * workload.shape(entry).parameters for entry in workload.large_downloads()) / GB
        at_once = scratch_at_once(self._site, self._estimates) / GB
        return (
            f"Disk, besides that: {models:.0f} GB of downloaded models, up to {2 * BYTES_EACH / GB:.0f} GB of "
            f"environments, and up to {at_once:.0f} GB of checkpoints and activations while training runs."
        )

    def _warnings(self) -> Iterator[str]:
        yield from size_problems(self._site, self._estimates, USABLE_SHARE)
        yield from time_warnings(self._site, self._estimates)


def _summary(jobs: list[dict[str, Any]]) -> list[Any]:
    largest = [max(job[key] for job in jobs) for key in ("cards", "card_gb", "memory_gb")]
    totals = sum(job["disk_gb"] for job in jobs), max(job["hours"] for job in jobs)
    return [len(jobs), *largest, *totals, sum(job["cards"] * job["hours"] for job in jobs), _verification(jobs)]


def _verification(jobs: list[dict[str, Any]]) -> str:
    on_gpu = [job for job in jobs if job["cards"]]
    if not (measured := [job for job in on_gpu if job["measured"]]):
        return "unverified" if on_gpu else ""
    names = ", ".join(dict.fromkeys(job["measured"]["card"] for job in measured))
    peak = max(job["measured"]["card_gb"] for job in measured)
    ratio = sum(job["measured"]["hours"] for job in measured) / sum(job["hours"] for job in measured)
    return f"{len(measured)} of {len(on_gpu)} ran on {names}: {peak:.1f} GB, {ratio:.1f} × the time"
