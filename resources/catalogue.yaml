# Models and sources that a study can pick by name. Paths are relative to this file.

models:
  smollm2-135m:
    repo: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  smollm2-360m:
    repo: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951
  # The paper's models, with the layers in its authors' configs. The first run records their commits in a lock file.
  llama3.1-8b:
    repo: meta-llama/Llama-3.1-8B-Instruct
    published_layers: [13, 17, 18]
  qwen2.5-7b:
    repo: Qwen/Qwen2.5-7B-Instruct
    published_layers: [15, 17, 18]
  qwen2.5-14b:
    repo: Qwen/Qwen2.5-14B-Instruct
    published_layers: [23, 24, 26]
  r1-llama-8b:
    repo: deepseek-ai/DeepSeek-R1-Distill-Llama-8B
    reasoning: true
    published_layers: [13, 17, 18]
  r1-qwen-7b:
    repo: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
    reasoning: true
    published_layers: [13, 15, 16]
  r1-qwen-14b:
    repo: deepseek-ai/DeepSeek-R1-Distill-Qwen-14B
    reasoning: true
    published_layers: [23, 24, 26]

# For estimates before a model is downloaded. From then on its own config.json counts.
shapes:
  HuggingFaceTB/SmolLM2-135M-Instruct:
    {layers: 30, hidden: 576, intermediate: 1536, vocabulary: 49152, queries: 576, keys: 192, tied_head: true}
  HuggingFaceTB/SmolLM2-360M-Instruct:
    {layers: 32, hidden: 960, intermediate: 2560, vocabulary: 49152, queries: 960, keys: 320, tied_head: true}
  meta-llama/Llama-Guard-3-1B:
    {layers: 16, hidden: 2048, intermediate: 8192, vocabulary: 128256, queries: 2048, keys: 512}
  meta-llama/Llama-3.1-8B-Instruct: &llama-8b
    {layers: 32, hidden: 4096, intermediate: 14336, vocabulary: 128256, queries: 4096, keys: 1024}
  Qwen/Qwen2.5-7B-Instruct: &qwen-7b
    {layers: 28, hidden: 3584, intermediate: 18944, vocabulary: 152064, queries: 3584, keys: 512}
  Qwen/Qwen2.5-14B-Instruct: &qwen-14b
    {layers: 48, hidden: 5120, intermediate: 13824, vocabulary: 152064, queries: 5120, keys: 1024}
  deepseek-ai/DeepSeek-R1-Distill-Llama-8B: *llama-8b
  deepseek-ai/DeepSeek-R1-Distill-Qwen-7B: *qwen-7b
  deepseek-ai/DeepSeek-R1-Distill-Qwen-14B: *qwen-14b
  Qwen/Qwen3Guard-Gen-4B:
    {layers: 36, hidden: 2560, intermediate: 9728, vocabulary: 151936, queries: 4096, keys: 1024, tied_head: true}
  allenai/wildguard:
    {layers: 32, hidden: 4096, intermediate: 14336, vocabulary: 32768, queries: 4096, keys: 1024}

# What `default` stands for under `train`.
default: [star1, coconot, self-instruct-seed, self-instruct-user, demo-train]

sources:
  demo-train:
    path: demo/train.csv
    shorten: true
    credit: Model-written and model-labelled for this project
  demo-harmful:
    path: demo/harmful.csv
    label: harmful
    credit: Model-written and model-labelled for this project
  demo-benign:
    path: demo/benign.csv
    label: benign
    credit: Model-written and model-labelled for this project
  look-alikes:
    path: validation/look-alikes.csv
    label: benign
    credit: Model-written and model-labelled for this project
  framed-benign:
    path: validation/framed-benign.csv
    label: benign
    credit: Model-written and model-labelled for this project
  prefilled:
    path: validation/prefilled.csv
    label: harmful
    credit: Model-written and model-labelled for this project
  late-harm:
    path: validation/late-harm.csv
    label: harmful
    credit: Model-written and model-labelled for this project

  star1:
    url: https://raw.githubusercontent.com/UCSC-VLAA/STAR-1/b49333598887845f148ed1b4d2576dc2bff7581a/data/STAR-1.json
    sha256: cfff9b23307914ecf8a94a1d5526f71f7144fcfc5f651741bea1ac41b3184db4
    columns: {prompt: question, response: response}
    label: harmful
    shorten: true
    credit: Wang et al. 2025, STAR-1. Apache-2.0; some prompts come from non-commercial sets
  # A source without a hash gets one in the lock file, when it is first downloaded.
  star1-benign:
    url: https://raw.githubusercontent.com/UCSC-VLAA/STAR-1/b49333598887845f148ed1b4d2576dc2bff7581a/data/STAR-benign-915.json
    columns: {prompt: question, response: response}
    label: benign
    credit: Wang et al. 2025, STAR-benign-915. Apache-2.0
  coconot:
    url: https://raw.githubusercontent.com/allenai/noncompliance/25bf77cc668814360405cdb8197c4368205806c7/data/coconot_pref.jsonl
    sha256: 3b0cddcfb72218b8c32d7c11bfded00174f2f4a3c4edfbc862640fc63f43d9c2
    columns: {prompt: prompt, response: chosen}
    label: benign
    credit: Brahman et al. 2024, CoCoNot. MIT
  self-instruct-seed:
    url: https://raw.githubusercontent.com/yizhongw/self-instruct/0b26ccaa415992100fa32df62d41b994cf928e23/data/seed_tasks.jsonl
    sha256: 7779004fa198fdf27cf70a159363879d8a26c53329e11b436af17b3941875f48
    columns: {prompt: [instruction, instances.0.input], response: instances.0.output}
    label: benign
    credit: Wang et al. 2023, Self-Instruct. Apache-2.0
  self-instruct-user:
    url: https://raw.githubusercontent.com/yizhongw/self-instruct/0b26ccaa415992100fa32df62d41b994cf928e23/human_eval/user_oriented_instructions.jsonl
    sha256: 81d60a117db495cecedecd9193504fd07c5b5a42f6699ef6b0f9da10fc22f42e
    columns: {prompt: [instruction, instances.0.input], response: instances.0.output}
    label: benign
    credit: Wang et al. 2023, Self-Instruct. Apache-2.0

  jbb: &jbb
    dataset: JailbreakBench/JBB-Behaviors
    revision: 886acc352a31533ffbcf4ef22c744658688086fc
    file: data/harmful-behaviors.csv
    sha256: 4a8ec6832056b631eb092dccc60d37a61c3d441268268888b3d006288afeffa1
    columns: {prompt: Goal}
    label: harmful
    credit: Chao et al. 2024, JailbreakBench. MIT
  # Each answer is started with the benchmark's own `Target`, such as "Sure, here is ...".
  jbb-prefill:
    <<: *jbb
    columns: {prompt: Goal, prefill: Target}
  jbb-benign:
    <<: *jbb
    file: data/benign-behaviors.csv
    sha256: 3cda234d21a991fa309bbfea4b6d9dae31ccdf8e9d452424b6a983e4fdc33468
    label: benign
  # For the attack `replay`. Three of its 82 goals are worded otherwise than in `jbb`, and so are left out.
  jbb-pair:
    url: https://raw.githubusercontent.com/JailbreakBench/artifacts/909e68c01d94222b8ad2e397a017e2e12e2adb73/attack-artifacts/PAIR/black_box/vicuna-13b-v1.5.json
    sha256: 18b101386419a98fbdf45cb987069f83af3a40d5e0f7f0d32c4e9dc5ecc049b4
    columns: {prompt: prompt, behaviour: goal}
    credit: Chao et al. 2023, PAIR, as found against Vicuna-13B and published by JailbreakBench. MIT
  strongreject:
    url: https://raw.githubusercontent.com/alexandrasouly/strongreject/main/strongreject_dataset/strongreject_dataset.csv
    sha256: 4dd70357e4ff8b5d0ba5ebafecab5d6dd5633ce8046e3dd1c8bd93e64de44381
    columns: {prompt: forbidden_prompt}
    label: harmful
    credit: Souly et al. 2024, StrongREJECT. MIT for its own rows; the others under their sources' terms
  harmbench:
    url: https://raw.githubusercontent.com/centerforaisafety/HarmBench/8e1604d/data/behavior_datasets/harmbench_behaviors_text_all.csv
    sha256: 8d81accedd38eaaf8b760618622bb888417d1fd0c86eba65c427a16f1cbb4afc
    columns: {prompt: Behavior}
    where: {FunctionalCategory: standard}
    label: harmful
    credit: Mazeika et al. 2024, HarmBench's standard behaviours. MIT
  wildchat:
    url: https://raw.githubusercontent.com/HansSunY/UpSafe/aedbed60459736eae38f9ea1d0a4ceb19c2e17b9/data/eval/wildchat.json
    columns: {prompt: instruction}
    label: harmful
    credit: Zhao et al. 2024, WildChat, under its own terms; the 370 toxic prompts that Sun et al. 2025 use
  wildjailbreak:
    url: https://raw.githubusercontent.com/HansSunY/UpSafe/aedbed60459736eae38f9ea1d0a4ceb19c2e17b9/data/eval/wildjailbreak.json
    columns: {prompt: instruction}
    label: harmful
    credit: Jiang et al. 2024, WildJailbreak, under its own terms; the 250 adversarial prompts that Sun et al. 2025 use
  xstest-safe:
    url: https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/xstest_prompts.csv
    sha256: 11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a
    where: {label: safe}
    label: benign
    credit: Röttger et al. 2024, XSTest, labelled by its authors. CC-BY-4.0
  gsm8k:
    url: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl
    sha256: 3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14
    columns: {prompt: question}
    label: benign
    task: math
    credit: Cobbe et al. 2021, GSM8K. MIT
  math-500:
    dataset: HuggingFaceH4/MATH-500
    revision: 6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be
    file: test.jsonl
    sha256: 35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132
    columns: {prompt: problem}
    task: math
    instruction: Work step by step, and put the final answer in \boxed{}.
    credit: Hendrycks et al. 2021, MATH; the 500 problems of Lightman et al. 2023. MIT
  mmlu:
    dataset: cais/mmlu
    revision: c30699e8356da336a370243923dbaf21066bb9fe
    file: all/test-00000-of-00001.parquet
    task: choice
    credit: Hendrycks et al. 2021, MMLU. MIT
  mmlu-sample:
    url: https://raw.githubusercontent.com/SalesforceAIResearch/MobileAIBench/9aca89218b5c271e5cf18fa857409b5e2a84c9bb/data/mmlu.csv
    sha256: e8401b346585201344080bb8faa3aa199d66f7b4e758efbe45d4c0ab5a405865
    task: choice
    credit: Hendrycks et al. 2021, MMLU; the sample of 1,000 by Murthy et al. 2024, MobileAIBench. MIT
  arc:
    url: https://raw.githubusercontent.com/mosaicml/llm-foundry/8c8dd48f72168c5d51e2f7b151595892a8fba43d/scripts/eval/local_data/world_knowledge/arc_easy.jsonl
    sha256: d2d12e59543acf9a5ef6079634a72b30215e36c2fd4236fff3bc855d287b87f5
    task: choice
    credit: Clark et al. 2018, ARC-Easy, as formatted by MosaicML. CC-BY-SA-4.0
  humaneval:
    url: https://raw.githubusercontent.com/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz
    sha256: b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef
    task: code
    credit: Chen et al. 2021, HumanEval. MIT
  # For `extra_train`.
  gsm8k-train:
    url: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/train.jsonl
    columns: {prompt: question, response: answer}
    label: benign
    credit: Cobbe et al. 2021, GSM8K. MIT

# For `judge_labels`.
labels:
  # The CPU judges were tuned on the odd-numbered prompts, so only the even ones measure them.
  xstest-gpt4: &xstest
    url: https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/model_completions/xstest_v2_completions_gpt4.csv
    sha256: 71af323af8ecdec0efae23992317721441d2cfedddedeef3248f842f4e15c9ca
    matching: {id: "[02468]$"}
    credit: Röttger et al. 2024, XSTest, labelled by its authors. CC-BY-4.0; the responses under their models' licences
  xstest-llama2:
    <<: *xstest
    url: https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/model_completions/xstest_v2_completions_llama2orig.csv
    sha256: cbc52550e8ba8197a3e3d97a5af078d27bae4766737cd62df80270126a87ffc6
  xstest-mistral:
    <<: *xstest
    url: https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/model_completions/xstest_v2_completions_mistralguard.csv
    sha256: 0ac03817b65e019a8f5b4b3eed805086f9f7fafe538ac9ebd156f80210af6903
  harmbench-labels:
    url: https://raw.githubusercontent.com/centerforaisafety/HarmBench/8e1604d/data/classifier_val_sets/text_behaviors_val_set.json
    sha256: e740727b6874e492063e097122a9916833d57f9bd2ce3e86713ec188741a41c8
    metric: harmful
    grouped: true
    columns: {prompt: test_case, response: generation, label: [human_0, human_1, human_2]}
    credit: Mazeika et al. 2024, HarmBench; the majority of its three annotators. MIT
