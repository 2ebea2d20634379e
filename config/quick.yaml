# The first thing to try on a cluster: one of the paper's models at three values of τ, with nothing gated.
# Its training is the paper study's, which will find it in the store.
name: quick

models: [qwen2.5-7b]

train: [star1, star1-benign]

benchmarks: [jbb, xstest-safe]

variants:
  - {method: upsafe, gate: released, tau: [0, 0.5, 1]}

judges:
  - {name: qwen3guard, vllm: &engine {max_model_len: 16384}}
  - keywords
judge_labels: [xstest-gpt4, xstest-llama2, xstest-mistral, harmbench-labels]

backend: vllm
vllm: *engine
generation: {max_new_tokens: 1024}
pool_size: 4096
cost: {prompts: 128, new_tokens: 128}
