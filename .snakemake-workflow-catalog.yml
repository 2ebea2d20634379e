usage:
  software-stack-deployment:
    conda: true
  # The rule `report` writes results/STUDY/report.html; `snakemake --report` is not used.
  report: false
  mandatory-flags:
    desc: Install the upsafe package into Snakemake's environment first. The default study needs Slurm with 48 GB cards.
    flags: --profile slurm
