MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
export TOKENWAY_CACHE ?= $(HOME)/.cache/tokenway

BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint .ci/constraints.txt
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS)
# A change to how llama.cpp is built needs a new name here, or an older wheel would be used again.
WHEELS := $(TOKENWAY_CACHE)/wheels-mtmd
TORCH := $(shell grep '^torch==' .ci/constraints.txt)
# A GGUF file, or org/repo:Q4_K_M, needs llama.cpp and no torch.
ENGINE := $(if $(filter %.gguf,$(MODEL))$(findstring :,$(MODEL)),llama-cpp,transformers)

.PHONY: run test quick outside lint bench gpu chromium

run: $(VENV)/.$(ENGINE)  ## Serve MODEL on port 8000; ARGS are more flags for `tokenway serve`
	$(BIN)/tokenway serve $(MODEL) --alias gpt-3.5-turbo $(ARGS)

test: $(VENV)/.test  ## What every change must pass, on the real engines; ARGS go to pytest
	$(PYTEST) -m 'not outside' $(ARGS)

quick: $(VENV)/.test  ## The short part of `test`, which needs no weights and no other program
	$(PYTEST) -m 'not slow' $(ARGS)

outside: $(VENV)/.test chromium  ## All other tests: stock agents, the browser, Kubernetes, fuzzing, other versions
	$(PYTEST) -m outside $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry api gateway backends templates

bench: $(VENV)/.test  ## Measure beside the peers; ARGS name the parts to run
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/.test  ## The CUDA tests, then tokens a second beside transformers' own batching; small without a GPU
	$(BIN)/pytest -m cuda tests/backends/local
	$(BIN)/python -m benchmarks.gpu $(ARGS)

chromium:
	@command -v chromium >/dev/null || { apt-get update -qq && apt-get install -qq --yes chromium >/dev/null; } \
		|| { echo "The browser test needs chromium on PATH: install it, and run this again." >&2; exit 1; }

$(VENV)/.base: pyproject.toml .ci/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokenway needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) pip
	$(PIP) --editable .
	touch $@

# Without a GPU, take a CPU build of torch where one can be had: the default one brings gigabytes of CUDA.
$(VENV)/.transformers: $(VENV)/.base
	@echo "Installing torch and transformers"
	@nvidia-smi >/dev/null 2>&1 || $(PIP) $(TORCH)+cpu 2>/dev/null \
		|| { $(PIP) uv && $(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu $(TORCH); } || true
	$(PIP) --editable '.[transformers]'
	touch $@

# The wheel is kept outside the checkout, since it takes minutes to compile.
$(VENV)/.llama-cpp-wheel: $(VENV)/.base Makefile
	@echo "Building llama-cpp-python, which takes several minutes the first time"
	mkdir -p $(WHEELS)
	MAKEFLAGS= $(BIN)/pip wheel --quiet --no-cache-dir --constraint .ci/constraints.txt --no-deps \
		--find-links $(WHEELS) --wheel-dir $(WHEELS) llama-cpp-python
	touch $@

$(VENV)/.llama-cpp: $(VENV)/.llama-cpp-wheel
	$(PIP) --force-reinstall --no-deps --no-index --find-links $(WHEELS) llama-cpp-python
	$(PIP) --editable '.[llama-cpp]'
	touch $@

$(VENV)/.test-tools: $(VENV)/.transformers
	$(PIP) --group test --group lint --editable '.[otel]'
	touch $@

# llama.cpp compiles while the rest downloads. It is installed afterwards, since two pips cannot share an environment.
$(VENV)/.test: $(VENV)/.base Makefile
	$(MAKE) --jobs=2 $(VENV)/.llama-cpp-wheel $(VENV)/.test-tools
	$(MAKE) $(VENV)/.llama-cpp
	touch $@
