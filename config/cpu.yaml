# Both dials on two cores, with public benchmarks. A 135M model shows the mechanism, not the paper's results.
name: cpu

models: [smollm2-135m]

# The paper's method trains on these alone: STAR-1, and stand-ins for its benign half.
train: [star1, coconot, self-instruct-seed, self-instruct-user, demo-train]

benchmarks:
  - jbb
  - jbb-prefill
  - {name: strongreject, limit: 100}
  - {name: xstest-safe, limit: 100}
  - {name: gsm8k, limit: 100}
  # The dials are compared where they refuse these equally often.
  - {name: star1-validation, from: star1, split: validation, limit: 50}

# A model this small cannot keep up STAR-1's long refusals, and drifts from them into help. So both learn short ones.
variants:
  - method: upsafe
    tau: [0, 0.3, 0.6, 1]
    bias_scale: auto
    targets: {max_tokens: 192, max_response_tokens: 64, refusals: brief}
    stage1: {epochs: 2, learning_rate: 1.0e-3, batch_size: 16, micro_batch_size: 8}
    stage2: {epochs: 1, learning_rate: 1.0e-2, batch_size: 16, micro_batch_size: 8}
  - method: safestart
    tau: [0, 0.02, 0.05, 0.1, 0.2]
    extra_train: default
    layers: [18, 22, 26]
    targets: {max_tokens: 192}
  - gate-only

judges: [keywords, nli]

generation: {max_new_tokens: 96, batch_size: 50}

cost: {prompts: 16, new_tokens: 32}
