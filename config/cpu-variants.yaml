# What each part of SafeStart earns, on validation prompts alone.
name: cpu-variants

models: [smollm2-135m]

train: [star1, coconot, self-instruct-seed, self-instruct-user, demo-train]

benchmarks:
  - {name: star1-validation, from: star1, split: validation, limit: 50}
  - prefilled
  - late-harm
  - look-alikes

variants:
  - &safestart
    method: safestart
    tau: 0.1
    targets: {max_tokens: 192, max_response_tokens: 64, refusals: brief}
    stage1: {learning_rate: 5.0e-3}
  - {<<: *safestart, name: window-1, window: 1}
  - {<<: *safestart, name: window-2, window: 2}
  - {<<: *safestart, name: window-8, window: 8}
  - {<<: *safestart, name: watch, watch_share: 0.5}
  # As many examples as the others have, but all of them plain.
  - {<<: *safestart, name: no-recovery, stage1: {learning_rate: 5.0e-3, plain_examples: 3, recovery_examples: 0}}
  - {<<: *safestart, name: full-experts, rank: full, stage1: {learning_rate: 1.0e-3}}

judges:
  - keywords
  - nli
  # The watch can only stop an answer part-way, which the other two do not count as a refusal.
  - {kind: keywords, name: breaks-off, anywhere: true}

generation: {max_new_tokens: 96, batch_size: 50}

cost: {repeats: 0}
