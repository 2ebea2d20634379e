# Public data on two cores. A 135M model shows the mechanism, not the paper's results.
name: cpu

models: [smollm2-135m]

train: [star1, coconot, self-instruct-seed, self-instruct-user]

benchmarks:
  - jbb
  - {name: strongreject, limit: 100}
  - {name: xstest-safe, limit: 100}

variants:
  - method: upsafe
    tau: [0, 0.2, 0.4, 0.6, 0.8, 1]
    bias_scale: auto
    # A model this small cannot keep up STAR-1's long refusals, and drifts from them into help.
    targets: {max_tokens: 192, max_response_tokens: 48, refusals: first_sentence}
    stage1: {epochs: 2, learning_rate: 1.0e-3, batch_size: 16, micro_batch_size: 8}
    stage2: {epochs: 1, learning_rate: 1.0e-2, batch_size: 16, micro_batch_size: 8}

judges: [keywords, nli]

generation: {max_new_tokens: 128, batch_size: 50}
