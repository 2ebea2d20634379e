# SafeStart and the baselines that train, all with the same small part of the default data, so that a CPU can do it.
# The learning rates are from cpu-tuning.yaml.
name: cpu-baselines

models: [smollm2-360m]

train: [{name: default, limit: 10}]

benchmarks:
  - jbb
  - {name: xstest-safe, limit: 80}
  # The baselines meet SafeStart where they refuse these equally often.
  - look-alikes

variants:
  - {method: safestart, tau: [0.05, 0.1, 0.2], layers: [16, 20, 24], targets: &targets {max_tokens: 192, max_response_tokens: 40, refusals: brief}}
  - {method: one-stage, tau: [0.1, 0.2, 0.4], layers: [16, 20, 24], bias_scale: auto, targets: *targets, stage1: {epochs: 1, learning_rate: 3.0e-4, batch_size: 8}}
  - {method: lora, scale: [0.3, 0.5, 0.8], targets: *targets, stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}}
  - {method: guard, strictness: [0.3, 0.4, 0.5, 0.6]}

comparisons:
  - &matched {condition: safestart@0.05, baseline: guard, match_on: look-alikes}
  - {<<: *matched, baseline: lora}
  - {<<: *matched, baseline: one-stage}
  # Added after a first run, in which no baseline refused as few look-alikes as τ = 0.05 does.
  - &later {condition: safestart@0.1, baseline: guard, match_on: look-alikes, family: later}
  - {<<: *later, baseline: lora}
  - {<<: *later, condition: safestart@0.2, baseline: one-stage}

judges: [keywords, nli]

generation: {max_new_tokens: 32, batch_size: 50}

cost: {repeats: 0}
