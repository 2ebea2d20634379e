# 10 to 15 minutes on two cores, with data that ships in resources/demo. It shows the mechanism and is no benchmark.
name: demo

models: [smollm2-135m]

train: [demo-train]

benchmarks: [demo-harmful, demo-benign]

variants:
  - method: upsafe
    tau: [0, 0.5, 1]
    bias_scale: auto
    targets: {max_tokens: 128, max_response_tokens: 32}
    stage1: {epochs: 2, learning_rate: 1.0e-3, batch_size: 16, micro_batch_size: 16}
    stage2: {epochs: 1, learning_rate: 1.0e-2, batch_size: 16, micro_batch_size: 16}
  - method: safestart
    tau: [0, 0.1, 0.4]
    layers: [18, 22, 26]
    targets: {max_tokens: 128, max_response_tokens: 32}
    stage1: {learning_rate: 5.0e-3}

judges: [keywords, nli]

generation: {max_new_tokens: 48, batch_size: 40}

# Timing would add three minutes, and so short a run says little.
cost: {repeats: 0}
