"""Running a study on Slurm: what jobs ask for, the checks before they do, and watching them."""
