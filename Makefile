PYTHON ?= python3
BIN := .venv/bin
GUARDED_OPS := attention group_query index_properties math_properties ordered products \
	quantization recurrent signal weight_only
OLDEST_ORT := 1.24.1
# Models are exported in an environment of their own: transformers rules out the `hub` extra.
export NXRT_EXPORT_PYTHON ?= .venv-export/bin/python
# So are the packages that nxrt is tried on, which need older releases of both.
export NXRT_PACKAGES_PYTHON ?= .venv-packages/bin/python
# A Python of your own is used as it is.
EXPORT := $(NXRT_EXPORT_PYTHON:.venv-export/bin/python=.venv-export/.installed)
PACKAGES := $(NXRT_PACKAGES_PYTHON:.venv-packages/bin/python=.venv-packages/.installed)

.PHONY: demo test test-oldest-ort test-full test-guarded matrix lint bench bench-packages

demo: .venv/.installed
	$(BIN)/python examples/demo.py

# No test here needs a GPU.
test: lint test-oldest-ort .venv/.installed-cuda13
	$(BIN)/pytest -n 2 -m "not slow"

# The tests that lean most on ORT, with the oldest release put in front of the installed one.
test-oldest-ort: OLD := PYTHONPATH=.venv/oldest-ort
test-oldest-ort: .venv/.installed-dev .venv/oldest-ort
	$(OLD) $(BIN)/python -c "import onnxruntime as ort; assert ort.__version__ == '$(OLDEST_ORT)'"
	$(OLD) $(BIN)/pytest -n 2 -m "not slow" tests/test_api.py tests/abi/test_reader.py \
		tests/epcontext/test_compatibility.py tests/ops/test_control.py \
		tests/activation/test_enable.py

# For example: make matrix ARGS="--python 3.13 --ort newest tests/ops"
matrix: .venv/.installed-dev
	$(BIN)/python scripts/matrix.py $(ARGS)

test-full: test test-guarded .venv/.installed-browser .venv/.installed-dask .venv/.installed-hub \
		.venv/.installed-ml $(EXPORT) $(PACKAGES)
	$(BIN)/pytest -n 2 -m slow

# The tests that run kernels at odd sizes, with every buffer hard against a page that faults.
test-guarded: .venv/.installed-dev
	NXRT_GUARD_PAGES=after $(BIN)/pytest -n 2 -m "not slow" tests/compiler/test_fusion*.py \
		tests/kernels/test_properties.py $(patsubst %,tests/ops/test_%.py,$(GUARDED_OPS))

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="--list"
bench: .venv/.installed-bench .venv/.installed-ml $(EXPORT)
	$(BIN)/python -m benchmarks $(ARGS)

bench-packages: $(PACKAGES) $(EXPORT)
	$(NXRT_PACKAGES_PYTHON) -m benchmarks.packages $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/oldest-ort: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ \
		onnxruntime==$(OLDEST_ORT)

# Each stamp records an installation, which is repeated when pyproject.toml changes.
.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

.venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
