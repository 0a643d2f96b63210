PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-long test-arm gpu-check gpu-wheels lint format clean

# Tests start hundreds of processes, which must not each compile the source where Python keeps no bytecode.
test: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2

test-long: $(VENV)/ready $(VENV)/clients/ready
	CLIENTS_PYTHON=$(abspath $(VENV))/clients/bin/python $(BIN)/pytest -q -m long

test-arm: $(VENV)/ready
	PYTHON=$(BIN)/python tests/on_arm.sh -q -k "not portable" \
		$(patsubst %,tests/kernels/test_%.py,lang matmul pack attention rowwise sampling gguf_blocks)

# It installs nothing, so that it works with no network. docs/gpu.md says what GPU_PYTHON must have.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/ready),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu.py

# These two describe the GPU host, which need not be like the machine that fetches its wheels.
GPU_PYTHON_VERSION ?= 3.12
GPU_MACHINE ?= x86_64
gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py --python $(GPU_PYTHON_VERSION) --machine $(GPU_MACHINE)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist .*_cache

# Outside clients pin their own versions of the SDKs, so they get an environment of their own.
$(VENV)/clients/ready: Makefile | $(VENV)/ready
	$(PYTHON) -m venv $(VENV)/clients
	$(VENV)/clients/bin/pip install -q 'lm-eval[api]' litellm cohere
	touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
