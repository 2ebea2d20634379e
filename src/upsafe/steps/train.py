"""Training a dial, putting its parts together as a bundle, and measuring how that routes."""

from safetensors.torch import load_file

from upsafe.model.bundle import Bundle
from upsafe.steps.dial_job import WorkflowDialJob
from upsafe.steps.job import Job
from upsafe.study.schema import named
from upsafe.tables import ROUTING


def _dial_job(job: Job, model: str, variant: str) -> WorkflowDialJob:
    return WorkflowDialJob(job, model, named(job.study.dials, variant), job.base(model))


def train_dial(job: Job, model: str, variant: str) -> None:
    """The body of draft_openings, train_experts, train_router, train_gate and calibrate."""
    dial_job = _dial_job(job, model, variant)
    dial_job.dial.train(job.rule, dial_job)


def bundle(job: Job, model: str, variant: str) -> None:
    dial_job = _dial_job(job, model, variant)
    dial = dial_job.dial
    rules = dial.rules_with_weights()
    weights = {name: weight for rule in rules for name, weight in load_file(dial_job.weights(rule)).items()}
    stage1, *later = (dial_job.summary(rule) for rule in rules if rule != "calibrate")
    settings = dial.recorded_settings()
    for data in dial.data_settings():
        settings |= data
    Bundle.create(
        job.paths.bundle(model, variant),
        weights,
        routing=dial.routing(dial_job, stage1["layers"], weights),
        base=dial_job.base,
        layers=stage1["layers"],
        n_experts=dial.n_experts,
        rank=dial.low_rank,
        training={"settings": settings, "stage1": stage1, "stage2": later[0] if later else None},
    )


def profile_routing(job: Job, model: str, variant: str) -> None:
    dial_job = _dial_job(job, model, variant)
    rows = dial_job.dial.routing_profile(dial_job, Bundle.open(job.paths.bundle(model, variant)))
    ROUTING.write(job.paths.routing(model, variant), rows)
