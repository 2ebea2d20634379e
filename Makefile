PYTHON ?= python3
CORES ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed
VLLM_INSTALLED := .venv-vllm/.installed

.PHONY: install install-vllm demo test test-demo test-slurm test-vllm lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "upsafe needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,slurm]'
	touch $@

install-vllm: $(VLLM_INSTALLED)

# With the pins of the conda environment. uv installs these 9 GB several times faster than pip.
$(VLLM_INSTALLED): envs/vllm.yaml $(INSTALLED)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-vllm
	sed -n 's/^      - //p' envs/vllm.yaml | $(BIN)/uv pip install --python .venv-vllm --compile-bytecode \
		--requirements - --editable . pytest
	touch $@

demo: $(INSTALLED)
	$(BIN)/snakemake --configfile config/demo.yaml --cores $(CORES) --quiet rules host
	@echo "Open results/demo/report.html"

test: $(INSTALLED)
	$(BIN)/pytest

test-demo: demo
	$(BIN)/pytest -m demo

test-vllm: $(VLLM_INSTALLED)
	.venv-vllm/bin/pytest tests/with_vllm

test-slurm: $(INSTALLED)
	$(BIN)/pytest tests/with_slurm

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/snakemake --lint
