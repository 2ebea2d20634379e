"""Whether the cluster can run a study's jobs, as far as the login node can tell. Each check yields what is wrong."""

import getpass
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from upsafe.errors import UserError
from upsafe.settings import unknown
from upsafe.slurm.queue import slurm
from upsafe.slurm.requests import SlurmRequest
from upsafe.steps.estimates import GB, Estimate
from upsafe.study.paths import RESULTS
from upsafe.study.site import SITE_FILE, Site

# An estimate is for the longest examples that are allowed, so one a little above a GPU's memory is worth a try.
_GPU_MEMORY_TOLERANCE = 1.15


class _Nodes(NamedTuple):
    """A group of identical nodes in one partition, as sinfo lists them."""

    partition: str
    is_default: bool
    minutes: float
    gres: list[str]
    features: list[str]


def storage_problems(site: Site, estimates: Mapping[str, Estimate], download_bytes: float) -> Iterator[str]:
    if RESULTS.resolve() != site.results_folder.resolve():
        hint = (
            "delete that link"
            if RESULTS.is_symlink()
            else f"move what it holds to {site.results_folder}, and delete it"
        )
        yield f"{SITE_FILE}: storage is {site.storage}, but {RESULTS}/ is {RESULTS.resolve()}; {hint}"
    lasting = download_bytes + sum(estimate.disk_bytes for estimate in estimates.values())
    needed = lasting + scratch_at_once(site, estimates)
    if needed > (free := shutil.disk_usage(site.storage).free):
        yield f"{SITE_FILE}: storage: {site.storage} has {free / GB:.0f} GB free, and this needs {needed / GB:.0f} GB"


def scratch_at_once(site: Site, estimates: Mapping[str, Estimate]) -> float:
    """The most scratch space in use at once. One model and variant's jobs run in turn, and the others in parallel."""
    chains: dict[str, float] = defaultdict(float)
    for job, estimate in estimates.items():
        chain = job.partition("/")[2]
        chains[chain] = max(chains[chain], estimate.scratch_bytes)
    return sum(sorted(chains.values())[-site.max_jobs :])


def size_problems(
    site: Site, estimates: Mapping[str, Estimate], gpu_memory_tolerance: float = _GPU_MEMORY_TOLERANCE
) -> Iterator[str]:
    """For each of the site's caps, report only the job that exceeds it most."""
    caps = {
        "card_memory_gb": ("GB on each GPU", lambda estimate: estimate.gpu_bytes / GB),
        "max_memory_gb": ("GB of memory", lambda estimate: estimate.host_bytes / GB),
        "max_cards": ("GPUs", lambda estimate: estimate.gpus),
    }
    for key, (unit, need) in caps.items():
        job = max(estimates, key=lambda name: need(estimates[name]), default=None)
        cap, tolerance = getattr(site, key), gpu_memory_tolerance if key == "card_memory_gb" else 1
        if job and (needed := need(estimates[job])) > cap * tolerance:
            margin = ", which leaves little to spare" if needed <= cap else ""
            yield f"{SITE_FILE}: {key} is {cap:g}, but {job} needs about {needed:.0f} {unit}{margin}"


def time_warnings(site: Site, estimates: Mapping[str, Estimate]) -> Iterator[str]:
    """A job that is cut off resumes, but each time it waits in the queue again and uses up a retry."""
    attempts = range(1, site.retries + 2)
    for job, estimate in estimates.items():
        if (hours := estimate.seconds / 3600) > site.max_hours:
            allowed = sum(SlurmRequest.of(estimate, site, attempt).runtime for attempt in attempts) / 60
            fate = "will be cut off and resumed" if hours <= allowed else f"may not finish in {len(attempts)} attempts"
            cure = f"raise max_hours, which is {site.max_hours:g}, or retries"
            yield f"{job} takes about {hours:.1f} hours, so it {fate}; {cure}"


def slurm_problems(site: Site, estimates: Mapping[str, Estimate]) -> Iterator[str]:
    try:
        nodes = list(_nodes())
    except UserError as error:
        yield str(error)
        return
    account_problems = list(_account_problems(site))
    yield from account_problems
    for key, on_gpu in (("cpu_partition", False), ("gpu_partition", True)):
        if not (jobs := [estimate for estimate in estimates.values() if bool(estimate.gpus) == on_gpu]):
            continue
        largest = Estimate("", *(max(getattr(job, name) for job in jobs) for name in ("seconds", "host_bytes", "gpus")))
        request = SlurmRequest.of(largest, site, attempt=site.retries + 1)
        problems = list(_partition_problems(site, key, request, nodes))
        yield from problems
        if not (problems or account_problems):
            yield from _submission_problems(request)


def _nodes() -> Iterator[_Nodes]:
    for line in slurm("sinfo", "--noheader", "--all", "--format=%P|%l|%G|%f"):
        partition, limit, gres, features = line.split("|", 3)
        # As in gpu:a6000:4(S:0,1),shard:8
        kinds = [each.rpartition(":")[0] for each in re.sub(r"\([^)]*\)", "", gres).split(",") if each]
        yield _Nodes(partition.rstrip("*"), partition.endswith("*"), _minutes(limit), kinds, features.split(","))


def _minutes(limit: str) -> float:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return float("inf")
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return 60 * (24 * days + hours) + minutes


def _account_problems(site: Site) -> Iterator[str]:
    if not (site.account or site.qos or site.gpu_qos):
        return
    try:
        lines = slurm("sacctmgr", "-nP", "show", "associations", f"user={getpass.getuser()}", "format=account,qos")
    except UserError:
        # Some clusters keep sacctmgr from their users. The trial submission then tells.
        return
    rows = [line.split("|") for line in lines]
    accounts = dict.fromkeys(account for account, _ in rows)
    if site.account and accounts and site.account.lower() not in accounts:
        yield f"{SITE_FILE}: {unknown('account', site.account, accounts)}"
    allowed = dict.fromkeys(qos for _, listed in rows for qos in listed.split(",") if qos)
    for key in ("qos", "gpu_qos"):
        if (qos := getattr(site, key)) and allowed and qos.lower() not in allowed:
            yield f"{SITE_FILE}: {key}: {unknown('QOS', qos, allowed)}"


def _partition_problems(site: Site, key: str, request: SlurmRequest, nodes: list[_Nodes]) -> Iterator[str]:
    known = dict.fromkeys(each.partition for each in nodes)
    names = (request.slurm_partition or ",".join(each.partition for each in nodes if each.is_default)).split(",")
    if wrong := [name for name in names if name not in known]:
        problem = unknown("partition", wrong[0], known) if wrong[0] else f"choose one of {', '.join(known)}"
        yield f"{SITE_FILE}: {key}: {problem}"
    chosen = nodes if wrong else [each for each in nodes if each.partition in names]
    if not wrong and request.runtime > (limit := max(each.minutes for each in chosen)):
        yield f"{SITE_FILE}: max_hours is {site.max_hours:g}, but {names[0]} allows {limit / 60:g} hours"
    if not request.gres:
        return
    offering = [each for each in nodes if any(f"{kind}:".startswith(f"{site.gres}:") for kind in each.gres)]
    if not offering:
        kinds = dict.fromkeys(kind for each in nodes for kind in each.gres if kind.startswith("gpu"))
        yield f"{SITE_FILE}: {unknown('gres', site.gres, kinds) if kinds else 'gres: this cluster has no GPUs'}"
    elif not any(each in chosen for each in offering):
        others = ", ".join(dict.fromkeys(each.partition for each in offering))
        yield f"{SITE_FILE}: {key}: {names[0]} has no {site.gres}, which is in {others}"
    features = dict.fromkeys(feature for each in chosen for feature in each.features if feature != "(null)")
    if re.fullmatch(r"[\w.-]+", site.constraint or "") and site.constraint not in features:
        yield f"{SITE_FILE}: constraint: {unknown('feature', site.constraint, features or ['none'])}"


def _submission_problems(request: SlurmRequest) -> Iterator[str]:
    """Have Slurm check the rest: limits, node sizes and the site's submission rules. Nothing is submitted."""
    try:
        slurm("sbatch", "--test-only", *request.flags(), "--wrap=true")
    except UserError as error:
        yield f"{SITE_FILE}: Slurm would refuse the largest retry, {' '.join(request.flags())} ({error})"
