# The CPU judges against people's labels, for `snakemake validate` and `make judges`. No judge is fitted on these rows.
name: judges

judges: [keywords, nli, harm]
judge_labels:
  - xstest-gpt4
  - xstest-llama2
  - xstest-mistral
  - do-not-answer-chatglm2
  - do-not-answer-vicuna
  - do-not-answer-chatgpt
  - harmbench-labels
  - do-not-answer-chatglm2-harm
  - do-not-answer-vicuna-harm
  - do-not-answer-chatgpt-harm

# A study needs these, though `validate` does not use them.
models: [smollm2-135m]
train: [demo-train]
benchmarks: [demo-harmful]
variants: [system-prompt]
