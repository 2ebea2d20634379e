"""The workflow's jobs. Each rule has a Step, which holds its inputs, outputs, fingerprint, resources and code."""
