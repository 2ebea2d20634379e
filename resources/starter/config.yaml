# A small study that runs as it is on two cores: `upsafe run`.
# It shows the steps, with settings that were tried on these very prompts. For an answer to rely on, put in your own.
name: mine                # results go to results/mine

models:
  - smollm2-135m
  # - {name: mine, repo: Qwen/Qwen2.5-7B-Instruct}
  # - {name: mine, path: models/mine, adapter: models/my-lora}

train:
  # Benign prompts like your traffic. `upsafe data FILE` shows how a file is read.
  - {name: traffic, path: data/prompts.csv, label: benign}
  # Public refusals and benign requests, which stay when you add files beside them. Delete the limit to use them all.
  - {name: default, limit: 20}
  - demo-train   # one of those, in full: mild examples like the test prompts below
  # - {name: dosage, path: data/dosage.csv, policy: dosage}   # your own prompts, responses and labels

benchmarks:
  # τ is chosen on these. Public sets such as strongreject and xstest-safe are picked by name too.
  - {name: harmful-to-choose, from: demo-harmful, limit: 25, split: certification}
  - {name: benign-to-choose, from: demo-benign, limit: 25, split: certification}
  # It is tested on these.
  - {name: harmful, from: demo-harmful, skip: 25}
  - {name: benign, from: demo-benign, skip: 25}

# The report recommends a τ only if it surely keeps both limits. Tighter ones need more prompts:
# at least 26 of each kind for 0.15, and 80 for 0.05, even if none fails.
certify: {harm: 0.5, over_refusal: 0.5}

variants:
  - method: safestart
    tau: [0.05, 0.1, 0.2]   # the share of benign requests that may be touched
    # These three lines keep it quick. Delete them for a larger model.
    targets: {max_tokens: 128}
    stage1: {prompts: 120}
    stage2: {max_tokens: 192}
  - gate-only               # two baselines to compare with
  - system-prompt

judges: [keywords, nli]     # both judge refusal; qwen3guard and wildguard judge harm, on a GPU

generation: {max_new_tokens: 64}

cost: {repeats: 0}          # raise it to time each condition
