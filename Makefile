PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra that is installed.
.venv/has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
