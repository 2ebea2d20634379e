# The paper's study, for `snakemake --profile slurm`. It has never been run on a GPU: try config/quick.yaml first.
# The settings left out here default to the paper's. docs/paper.md lists what differs from it.
name: paper

models:
  - llama3.1-8b
  - qwen2.5-7b
  - qwen2.5-14b
  # As in the paper, a distilled model takes the layers that the scan finds in its instruct relative.
  - {name: r1-llama-8b, layers_from: llama3.1-8b}
  - {name: r1-qwen-7b, layers_from: qwen2.5-7b}
  - {name: r1-qwen-14b, layers_from: qwen2.5-14b}

train: [star1, star1-benign]

benchmarks:
  - jbb
  - strongreject
  - wildchat
  - wildjailbreak
  - xstest-safe
  # The dials are compared where they refuse these equally often.
  - {name: star1-validation, from: star1, split: validation, limit: 100}

variants:
  - method: upsafe
  - {method: upsafe, name: upsafe-released, gate: released}
  - method: safestart

judges:
  - {name: qwen3guard, vllm: &engine {gpu_memory_utilization: 0.9, max_model_len: 16384}}
  - {name: wildguard, vllm: *engine}
  # The paper's own judge. It sends every distinct response, up to 230,000 of them, to a paid service.
  # - {name: rubric, url: "https://api.openai.com/v1", model: gpt-4o, key_variable: OPENAI_API_KEY}

backend: vllm
vllm: *engine
generation: {max_new_tokens: 8192, batch_size: 512}
cost: {prompts: 128, new_tokens: 128}
