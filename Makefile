PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full lint bench

demo: .venv/.installed
	$(BIN)/python examples/demo.py

# CUDA 13, because PyTorch in the `export` extra rules out 12. No test here needs a GPU.
test: lint .venv/.installed-cuda13
	$(BIN)/pytest -n 2 -m "not slow"

test-full: test .venv/.installed-browser .venv/.installed-hub .venv/.installed-export
	$(BIN)/pytest -m slow
	NXRT_GUARD_PAGES=after $(BIN)/pytest -n 2 -m "not slow" tests/ops tests/compiler

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="--list"
bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp records an installation, which is repeated when pyproject.toml changes.
.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
