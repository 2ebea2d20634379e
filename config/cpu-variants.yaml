# What each part of SafeStart earns, on validation prompts alone. It shares its scan and its first variant with cpu.yaml.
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

judges: [keywords, nli]

generation: {max_new_tokens: 96, batch_size: 50}
