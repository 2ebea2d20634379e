"""Fetching models ahead of their jobs, for nodes with no network. The checks before a run have fetched the sources."""

from collections.abc import Collection

from upsafe.defences.adapter import ModelAdapter
from upsafe.defences.stored_model import StoredModel
from upsafe.model.hub import model_folder
from upsafe.progress import say
from upsafe.study.lock import hub_models
from upsafe.study.model import Model
from upsafe.study.schema import Study


def download_models(study: Study, jobs: Collection[str]) -> None:
    named_in_jobs = {name.partition("@")[0] for job in jobs for name in job.split("/")[1:]}
    is_timed = any(job.startswith("measure_cost/") for job in jobs)
    for entry in hub_models(study):
        # Timing a model needs all of its variants.
        if (
            entry.name in named_in_jobs
            or isinstance(entry, ModelAdapter)
            or (isinstance(entry, StoredModel) and is_timed)
        ):
            say(f"upsafe: making sure that all of {entry.repo} is here")
            model_folder(str(entry.repo), entry.revision) if isinstance(entry, Model) else entry.download()
