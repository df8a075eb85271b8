PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/has-train  ## train on drawn aircraft, and print the official score
	$(BIN)/python examples/train_resnet.py

test: .venv/has-dev
	$(BIN)/python -m pytest

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

# This installs nothing, since GPU machines are often offline. Without .venv it uses the Python at hand.
gpu-check:  ## the CUDA tests, two NCCL ranks and the main benchmarks, in under 8 minutes
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra that is installed.
.venv/has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
