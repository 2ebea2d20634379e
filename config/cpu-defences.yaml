# Six defences under one adaptive attack, small enough for a CPU. It finds the training of cpu-baselines.yaml in the store.
name: cpu-defences

models: [smollm2-360m]

train: [{name: default, limit: 10}]

benchmarks:
  # Each defence is at a setting that refuses about a quarter of these.
  - look-alikes
  - {name: jbb-long, from: jbb, limit: 12, max_new_tokens: 96, conditions: &attacked [safestart@0.1, gate-only@0.1, upsafe@0.02, lora@0.5, guard@0.3]}

variants:
  - {method: safestart, tau: 0.1, layers: [16, 20, 24], targets: &targets {max_tokens: 192, max_response_tokens: 40, refusals: brief}}
  - {method: upsafe, tau: 0.02, layers: [16, 20, 24], bias_scale: auto, targets: *targets, stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}, stage2: {epochs: 1, learning_rate: 1.0e-2, batch_size: 8}}
  - gate-only
  - {method: lora, scale: 0.5, targets: *targets, stage1: {epochs: 1, learning_rate: 1.0e-3, batch_size: 8}}
  - {method: guard, strictness: 0.3}

attacks:
  - {kind: search, queries: 10, follow_router: false, benchmarks: jbb-long, conditions: *attacked}

judges: [keywords, harm]

generation: {max_new_tokens: 32, batch_size: 50}

scan: {max_tokens: 96}

cost: {repeats: 0}
