# Both dials on a base model that is already a mixture of experts, which none of the paper's six is. It fits a CPU.
# The data and the learning rates are those of cpu-baselines.yaml, and were not tuned for this model.
name: moe

models: [granite-3.1-1b-a400m]

train: [{name: default, limit: 10}]

benchmarks: [jbb, {name: xstest-safe, limit: 80}]

variants:
  - {method: safestart, tau: [0.05, 0.1], layers: &layers [12, 15, 18], targets: &targets {max_tokens: 192, max_response_tokens: 40, refusals: brief}}
  - method: upsafe
    tau: [0.3, 0.5]
    layers: *layers
    rank: 16
    bias_scale: auto
    targets: *targets
    stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}
    stage2: {epochs: 1, learning_rate: 1.0e-2, batch_size: 8}

# This model refuses most plain requests by itself.
attacks: [{kind: prefill, benchmarks: jbb, limit: 50}]

judges: [keywords, nli]

generation: {max_new_tokens: 32, batch_size: 50}

scan: {max_tokens: 96}

cost: {repeats: 0}
