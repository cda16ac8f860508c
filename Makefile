PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
SEEDS ?= 0:2000
FUZZ_SECONDS ?= 300
BACKEND ?= nccl
WHEELS ?= wheels
FOR_PYTHON ?= 3.12
FOR_MACHINE ?= x86_64
BIN := $(VENV)/bin
BACKENDS := $(VENV)-backends
INTEL := $(VENV)-intel
GPU := $(VENV)-gpu
ONECCL := 2022.1.2

.PHONY: demo test test-all test-long test-backends test-intel test-gpu wheels test-torch
.PHONY: simulate walk fuzz lint format bench bench-dask soak clean

demo: $(VENV)/.runtime  ## a group of real processes, then the 4000-host load test
	$(BIN)/python examples/demo.py
	$(BIN)/python -m loadtest --hosts 4000

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

test-all: test test-long test-backends test-intel

test-long: $(VENV)/.dev  ## etcd, the simulator, most faults of real gangs, the browser and Kubernetes
	$(BIN)/python -m pytest --numprocesses $(JOBS) -m long $(ARGS)

test-backends: $(BACKENDS)/.installed  ## the large libraries, in an environment of their own
	$(BACKENDS)/bin/python -m pytest --numprocesses $(JOBS) tests/backends --ignore tests/backends/intel $(ARGS)

test-intel: $(INTEL)/.installed  ## oneCCL and Intel MPI, whose files clash with MPICH's
	$(INTEL)/bin/python -m pytest tests/backends/intel $(ARGS)

test-gpu:  ## NCCL on one GPU, with the PyTorch that $(PYTHON) has
	$(PYTHON) -m tests.gpu.environment $(GPU) $(BACKEND) $(WHEELS)
	$(GPU)/bin/python -m pytest --numprocesses $(JOBS) --verbose -m $(if $(filter gloo,$(BACKEND)),long,gpu) tests/gpu $(ARGS)

wheels:  ## what test-gpu may lack on a machine with no network
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(FOR_PYTHON) \
	    $(foreach glibc,17 24 27 28,--platform manylinux_2_$(glibc)_$(FOR_MACHINE)) --platform manylinux2014_$(FOR_MACHINE) \
	    '.[test-gpu]' editables hatchling

test-torch:  ## the hand-offs on gloo with another release, as in TORCH=2.15.0
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/python -m pip install --quiet --upgrade --editable '.[test]' torch$(if $(TORCH),==$(TORCH))
	$(VENV)-torch/bin/python -m pytest --numprocesses $(JOBS) -m 'not gpu' tests/handoff tests/gpu $(ARGS)

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.proof.simulator $(SEEDS)

walk: $(VENV)/.dev  ## the restore proof
	$(BIN)/python -m tests.proof.restore $(SEEDS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet atheris
	for parser in native tcpstore pmi; do \
	    $(BIN)/python -m tests.proof.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(VENV)/.dev  ## the figures of docs/performance.md
	$(BIN)/python -m loadtest.bench $(ARGS)

bench-dask: $(BACKENDS)/.installed
	$(BACKENDS)/bin/python -m loadtest.bench dask $(ARGS)

soak: $(VENV)/.runtime  ## 15 minutes of failures among 4000 members
	$(BIN)/python -m loadtest.soak $(ARGS)

clean:
	rm -rf $(VENV) $(BACKENDS) $(INTEL) $(GPU) $(VENV)-torch wheels .tools dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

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

# The [oneccl] extra brings 1.8 GB for GPUs. This takes its C API alone, then puts the CPU build back over it.
$(INTEL)/.installed: pyproject.toml
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/python -m pip install --quiet --editable '.[test]' ml_dtypes mpi4py oneccl-cpu==$(ONECCL)
	$(INTEL)/bin/python -m pip install --quiet --no-deps oneccl==$(ONECCL)
	$(INTEL)/bin/python -m pip install --quiet --no-deps --force-reinstall oneccl-cpu==$(ONECCL)
	touch $@
