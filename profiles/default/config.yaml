# Snakemake reads this by itself, and adds it to any --profile.

# It compares an input's content only up to this size, and above it would rerun on a `touch`.
# Weights, which can be larger, are `ancient` inputs beside a small file that holds their hash.
max-checksum-file-size: 1GB

# A job that was cut off takes its finished work from the store.
rerun-incomplete: true
