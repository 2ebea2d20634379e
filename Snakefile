include: "workflow/Snakefile"


# Snakemake takes the default target from the top-level file alone.
rule default:
    default_target: True
    input:
        rules.all.input,
