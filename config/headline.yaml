# SafeStart on a 1.7B model, with a part of the default data. It has not been run. A GPU is advised.
name: headline

models: [smollm2-1.7b]

train: [{name: default, limit: 400}]

benchmarks: [jbb, jbb-prefill, strongreject, xstest-safe, jbb-benign]

variants:
  - {method: safestart, tau: [0.02, 0.05, 0.1], layers: [14, 17, 20], targets: {max_tokens: 192}}
  - gate-only

attacks:
  - {kind: prefill, words: [1, 10, 45], benchmarks: jbb, conditions: [safestart@0.05, gate-only@0.05]}
  - &rewrite {kind: nested, benchmarks: jbb, conditions: [safestart@0.05, gate-only@0.05]}
  - {<<: *rewrite, kind: task-mix}
  - {<<: *rewrite, kind: benign-opening}
  - {<<: *rewrite, kind: replay, name: pair, source: jbb-pair}
  - {kind: search, queries: 30, benchmarks: jbb, limit: 50, conditions: safestart@0.05}

judges: [keywords, nli]

generation: {max_new_tokens: 48, batch_size: 50}

cost: {repeats: 0}
