# What rules ask for: a share of this machine, or on Slurm what follows from the model's size and the site file.

from dataclasses import fields

if site:
    from upsafe.steps.estimates import Estimator
    from upsafe.slurm.requests import SlurmRequest

    estimator = Estimator(study, paths, site)

    def requested(name):
        def value(wildcards, attempt, rulename):
            with exit_on_user_error():
                estimate = estimator.of(job_of(workflow.get_rule(rulename), wildcards))
            return getattr(SlurmRequest.of(estimate, site, attempt), name)

        return value

    LIGHT_THREADS = INFERENCE_THREADS = TRAINING_THREADS = TIMING_THREADS = requested("threads")
    LIGHT = HEAVY = {field.name: requested(field.name) for field in fields(SlurmRequest) if field.name != "threads"}
else:
    from upsafe.run.gpus import SEATS_VARIABLE
    from upsafe.run.gpus import seats
    from upsafe.study.needs import most_cards_of_a_job

    # One job a card. On a CPU, two jobs side by side decode faster than one on every core.
    SEATS = [] if study.compute.device == "cpu" else seats(most_cards_of_a_job(study))
    os.environ[SEATS_VARIABLE] = " ".join(SEATS)
    on_gpu, cores = study.compute.device == "cuda" or bool(SEATS), workflow.resource_settings.cores or 2
    LIGHT_THREADS, TRAINING_THREADS = 1, min(16, max(1, cores // max(1, len(SEATS))))
    INFERENCE_THREADS = min(8, max(1, cores // max(2, len(SEATS))))
    # All of them, so that no job runs beside one that is timed.
    TIMING_THREADS = (workflow.resource_settings.cores or 1) if study.cost.repeats else 1
    LIGHT, HEAVY = {}, {"gpu_jobs": int(on_gpu)}
    if "gpu_jobs" not in workflow.resource_settings.resources:
        workflow.register_resource("gpu_jobs", max(1, len(SEATS)))


resource_scopes:
    gpu_jobs="local",
