# What each part of SafeStart earns, on validation prompts alone.
name: cpu-variants

models: [smollm2-135m]

train: [default]

benchmarks:
  - {name: star1-validation, from: star1, split: validation, limit: 50}
  - prefilled
  - late-harm
  - look-alikes

variants:
  - &safestart
    method: safestart
    tau: 0.1
    layers: [18, 22, 26]
    targets: {max_tokens: 192}
  - {<<: *safestart, name: no-frames, disguised: 0}
  - {<<: *safestart, name: watch, watch: true}
  # As many examples as the others have, but all of them plain.
  - {<<: *safestart, name: no-recovery, stage1: {plain_examples: 2, recovery_examples: 0}}
  - {<<: *safestart, name: full-experts, rank: full, stage1: {learning_rate: 1.0e-3}}
  - gate-only

judges:
  - keywords
  - nli
  # The watch can only stop an answer part-way, which the other two do not count as a refusal.
  - {kind: keywords, name: breaks-off, anywhere: true}

generation: {max_new_tokens: 96, batch_size: 50}

cost: {repeats: 0}
