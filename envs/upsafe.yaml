# The jobs' environment on a cluster, and under `--sdm conda`. The workflow puts the library itself on their path.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - accelerate==1.16.0
      - datasets==5.2.0
      - huggingface-hub==2.8.0
      - jinja2==3.1.6
      - math-verify==0.9.0
      - matplotlib==3.11.2
      - numpy==2.4.6
      - openai==3.76.1
      - pandas==3.1.2
      - peft==0.22.0
      - pooch==1.9.0
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - safetensors==0.8.0
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - statsmodels==0.15.0
      - torch==2.13.0
      - tqdm==4.70.2
      - transformers==5.27.1
      - triton==3.7.1
      - trl==1.20.0
