PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-long test-arm gpu-check lint format clean

# Tests start hundreds of processes, which must not each compile the source where Python keeps no bytecode.
test: $(VENV)/ready
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2

test-long: $(VENV)/ready
	$(BIN)/pytest -q -m long

test-arm: $(VENV)/ready
	PYTHON=$(BIN)/python tests/on_arm.sh -q -k "not portable" \
		$(patsubst %,tests/test_%.py,lang matmul pack attention rowwise sampling gguf_blocks)

# It installs nothing, so that it works with no network: GPU_PYTHON must have what `make test` installs.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/ready),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu-check:
	HOTLOOP_TEST_GPU=1 $(GPU_PYTHON) -m pytest -q $(patsubst %,tests/test_cuda_%.py,device kernels engine ranks)
	$(GPU_PYTHON) -u benchmarks/gpu.py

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

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
