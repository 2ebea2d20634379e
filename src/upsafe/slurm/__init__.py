"""Slurm: what jobs ask for, the queue, the jobs' environments and the driver job."""
