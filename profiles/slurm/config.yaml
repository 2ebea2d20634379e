# What differs between clusters is in config/site.yaml, and what a job asks for is in upsafe.slurm.requests.
__use_yte__: true
__definitions__:
  - from upsafe.study.site import activate
__variables__:
  site: ?activate()

executor: slurm
jobs: ?site.max_jobs
retries: ?site.retries
keep-going: true
# A file written on one node can take this long to show on another.
latency-wait: 60
conda-prefix: ?str(site.environments_folder)

slurm-jobname-prefix: upsafe
# With sacct, the default, a cluster without accounting never shows a job as finished.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: ?site.poll_seconds
seconds-between-status-checks: ?site.poll_seconds
