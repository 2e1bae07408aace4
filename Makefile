PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Torch goes first, so that pip does not pick another build for a package that needs it.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Tests run side by side, so each gets one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test

demo: $(VENV)/.installed
	$(BIN)/margrave run

# The device tests build a mock device where there is no GPU, and need their own processes.
test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	CUDA_VISIBLE_DEVICES= $(PYTEST) --ignore tests/devices
	$(PYTEST) tests/devices

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
