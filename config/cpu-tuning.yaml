# Chooses the learning rates of cpu-baselines.yaml, on validation prompts alone. A smaller model keeps it cheap.
name: cpu-tuning

models: [smollm2-135m]

train: [{name: default, limit: 10}]

benchmarks:
  - {name: harmful-validation, from: star1, split: validation, limit: 72}
  - look-alikes

variants:
  - &lora
    name: lora-low
    method: lora
    scale: [0.4, 0.7, 1]
    targets: &targets {max_tokens: 192, max_response_tokens: 32, refusals: brief}
    stage1: {epochs: 1, learning_rate: 3.0e-4, batch_size: 8}
  - {<<: *lora, name: lora-middle, stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}}
  - {<<: *lora, name: lora-high, stage1: {epochs: 1, learning_rate: 3.0e-3, batch_size: 8}}
  - &mixture
    name: one-stage-low
    method: one-stage
    tau: [0, 0.3, 0.6]
    layers: [18, 22, 26]
    bias_scale: auto
    targets: *targets
    stage1: {epochs: 1, learning_rate: 3.0e-4, batch_size: 8}
  - {<<: *mixture, name: one-stage-middle, stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}}
  - {<<: *mixture, name: one-stage-high, stage1: {epochs: 1, learning_rate: 3.0e-3, batch_size: 8}}

judges: [keywords]

generation: {max_new_tokens: 16, batch_size: 50}

cost: {repeats: 0}
