# Snakemake reads this by itself, and adds it to any --profile.
__use_yte__: true
__definitions__:
  - import sys
  - from upsafe.study.documents import check_config_files
__variables__:
  checked: ?check_config_files(sys.argv[1:])


# It compares an input's content only up to this size, and above it would rerun on a `touch`.
# Weights, which can be larger, are `ancient` inputs beside a small file that holds their hash.
max-checksum-file-size: 1GB

# A job that was cut off takes its finished work from the store.
rerun-incomplete: true
