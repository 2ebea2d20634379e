# The default study: the paper's method with the paper's settings, which are the defaults of every key left out here.
# It needs a GPU, and has not been run on one. config/README.md lists the keys.
name: paper

models: [qwen2.5-7b]

# The paper takes its benign examples from STAR-1's benign set. These three public sets stand in for it.
train: [star1, coconot, self-instruct-seed, self-instruct-user]

benchmarks: [jbb, strongreject, xstest-safe]

variants:
  - method: upsafe
  - name: upsafe-released
    method: upsafe
    gate: released

judges: [keywords, nli]
