PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
BACKENDS := $(VENV)-backends

.PHONY: demo test test-all test-backends lint format bench clean

demo: $(VENV)/.runtime  ## a group of real processes, then the 4000-host load test
	$(BIN)/python examples/demo.py
	$(BIN)/python -m loadtest --hosts 4000

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

test-all: test test-backends

test-backends: $(BACKENDS)/.installed  ## the large libraries, in an environment of their own
	$(BACKENDS)/bin/python -m pytest --numprocesses $(JOBS) tests/backends $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(VENV)/.dev  ## the figures of docs/performance.md
	$(BIN)/python -m loadtest.bench $(ARGS)

clean:
	rm -rf $(VENV) $(BACKENDS) dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.runtime

$(BACKENDS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(BACKENDS)
	$(BACKENDS)/bin/python -m pip install --quiet --editable '.[dev-backends]'
	touch $@
