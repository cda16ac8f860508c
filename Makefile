PYTHON ?= python3
VENV ?= .venv
MICROMAMBA ?= micromamba
JOBS ?= 4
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

# PyTorch's CUDA builds, for the stand-in: the last with the older NCCL backend, and the newest.
NCCL_VERSIONS ?= 2.14.1 newest
BACKEND_MARKS ?= not wide and not gpu
NCCL_MARKS ?= gpu and not wide
NEWEST_TESTS := tests/agent/test_torchrun_lines.py tests/handoff/test_torch_contract.py

# Some environments compile only the modules that are used, at their first import.
unexport PYTHONDONTWRITEBYTECODE

# Environments with conda-forge's CPU builds, each named PYTHON-TORCH. The oldest also gets the oldest Dask.
OLDEST := 3.10-2.4.0
OLDEST_DASK := 2024.12.1
SHORT_VERSIONS ?= $(OLDEST) 3.14-2.10.0
VERSIONS ?= $(SHORT_VERSIONS) 3.13-2.14.1
# What runs in each of them: in make test-versions, and in its short form.
VERSION_TESTS ?= \
    tests/agent \
    tests/backends/test_dask_gangs.py \
    tests/backends/test_dask_partitions.py \
    tests/client \
    tests/core \
    tests/gpu \
    tests/handoff \
    tests/protocol \
    tests/server \
    tests/tcpstore
SHORT_VERSION_TESTS ?= \
    tests/agent/bridges/test_relay_rounds.py \
    tests/agent/test_lost_server.py::test_a_failure_during_the_outage_keeps_its_cause \
    tests/agent/test_run.py \
    tests/agent/test_torchrun_lines.py::test_the_store_outlasts_worker_0_and_is_at_the_master_port \
    tests/backends/test_dask_gangs.py::test_a_gang_runs_again_after_a_member_raises \
    tests/client/test_group.py \
    tests/handoff/test_exits.py \
    tests/handoff/test_torch.py::test_a_hand_off_that_failed_halfway_does_not_spoil_the_next \
    tests/handoff/test_torch_contract.py \
    tests/handoff/test_torchrun.py::test_a_worker_is_killed_and_then_rank_0s_node_is_replaced_by_a_spare \
    tests/tcpstore/test_port.py

.PHONY: demo test test-all test-long test-wide test-backends test-intel test-nccl test-gpu wheels test-torch
.PHONY: test-versions test-versions-short
.PHONY: environments simulate chaos walk fuzz lint format bench bench-dask bench-stalls soak clean

demo: $(VENV)/.runtime  ## a group of real processes, then the 4000-host load test
	$(BIN)/python examples/demo.py
	$(BIN)/python -m loadtest --hosts 4000

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

test-all: test test-long test-backends test-intel test-nccl

test-long: $(VENV)/.dev  ## etcd, the simulator, most faults of real gangs, the browser and Kubernetes
	$(BIN)/python -m pytest --numprocesses $(JOBS) -m 'long and not wide' $(ARGS)

test-wide: $(VENV)/.dev  ## more seeds, repetitions and variants of those
	$(BIN)/python -m pytest --numprocesses $(JOBS) -m 'wide and not gpu' $(ARGS)
	$(MAKE) test-backends test-nccl BACKEND_MARKS='wide and not gpu' NCCL_MARKS='gpu and wide'

test-backends: $(BACKENDS)/.installed  ## the large libraries, in an environment of their own
	$(BACKENDS)/bin/python -m pytest --numprocesses $(JOBS) -m '$(BACKEND_MARKS)' tests/backends \
	    --ignore tests/backends/intel $(ARGS)

test-intel: $(INTEL)/.installed  ## oneCCL and Intel MPI, whose files clash with MPICH's
	$(INTEL)/bin/python -m pytest tests/backends/intel $(ARGS)

test-nccl: $(NCCL_VERSIONS:%=.tools/nccl/%/stand-in/libcuda.so.1)  ## PyTorch's NCCL backends on a stand-in; needs g++
	status=0; for library in $(abspath $^); do \
	    LD_PRELOAD=$$library LD_LIBRARY_PATH=$${library%/*} $${library%/*/*}/bin/python -m pytest \
	        --numprocesses $(JOBS) -m '$(NCCL_MARKS)' tests/gpu $(ARGS) || status=1; \
	done; exit $$status
	$(dir $(lastword $^))../bin/python -m pytest --numprocesses $(JOBS) -m 'not wide' $(NEWEST_TESTS)

test-gpu:  ## NCCL on one GPU, with the PyTorch that $(PYTHON) has
	$(PYTHON) -m tests.gpu.environment $(GPU) $(BACKEND) $(WHEELS)
	$(GPU)/bin/python -m pytest --numprocesses $(JOBS) --verbose -m $(if $(filter gloo,$(BACKEND)),long,gpu) tests/gpu $(ARGS)

wheels:  ## what test-gpu may lack on a machine with no network
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(FOR_PYTHON) \
	    $(foreach glibc,17 24 27 28,--platform manylinux_2_$(glibc)_$(FOR_MACHINE)) --platform manylinux2014_$(FOR_MACHINE) \
	    '.[test-gpu]' editables hatchling

test-versions: $(VERSIONS:%=.tools/versions/%/.dataframes)  ## the ends of each range in docs/versions.md; needs micromamba
	$(call test-in,$(VERSIONS),$(VERSION_TESTS))

test-versions-short: $(SHORT_VERSIONS:%=.tools/versions/%/.installed)
	$(call test-in,$(SHORT_VERSIONS),$(SHORT_VERSION_TESTS))

test-in = status=0; for each in $(1); do \
    .tools/versions/$$each/bin/python -m pytest --numprocesses $(JOBS) -m 'not gpu and not wide' $(2) $(ARGS) || status=1; \
done; exit $$status

test-torch:  ## the hand-offs on gloo with a release from PyPI, as in TORCH=2.15.0
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/python -m pip install --quiet --upgrade --editable '.[test]' torch$(if $(TORCH),==$(TORCH))
	$(VENV)-torch/bin/python -m pytest --numprocesses $(JOBS) -m 'not gpu' tests/handoff tests/gpu $(ARGS)

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.proof.simulator $(SEEDS)
	$(BIN)/python -m tests.proof.simulator $(SEEDS) --agents

chaos: $(VENV)/.dev  ## real agents in network namespaces; needs root
	$(BIN)/python -m tests.chaos $(SEEDS) $(JOBS)

walk: $(VENV)/.dev  ## the restore proof
	$(BIN)/python -m tests.proof.restore $(SEEDS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet atheris
	for parser in native tcpstore pmi; do \
	    $(BIN)/python -m tests.proof.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

environments: $(VENV)/.dev $(BACKENDS)/.installed $(INTEL)/.installed $(SHORT_VERSIONS:%=.tools/versions/%/.installed)
environments: $(NCCL_VERSIONS:%=.tools/nccl/%/.installed)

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

bench-stalls: $(BACKENDS)/.installed
	$(BACKENDS)/bin/python -m loadtest.bench stalls $(ARGS)

soak: $(VENV)/.runtime  ## 15 minutes of failures among 4000 members
	$(BIN)/python -m loadtest.soak $(ARGS)

clean:
	rm -rf $(VENV) $(BACKENDS) $(INTEL) $(GPU) $(VENV)-torch wheels .tools dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

speed-up-imports = cp tests/support/rare_collections.pth $$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(call speed-up-imports,$(VENV))
	touch $@ $(VENV)/.runtime

$(BACKENDS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(BACKENDS)
	$(BACKENDS)/bin/python -m pip install --quiet --editable '.[dev-backends]'
	$(call speed-up-imports,$(BACKENDS))
	touch $@

# The [oneccl] extra brings 1.8 GB for GPUs. This takes its C API alone, then puts the CPU build back over it.
$(INTEL)/.installed: pyproject.toml
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/python -m pip install --quiet --no-compile --editable '.[test]' ml_dtypes mpi4py oneccl-cpu==$(ONECCL)
	$(INTEL)/bin/python -m pip install --quiet --no-deps oneccl==$(ONECCL)
	$(INTEL)/bin/python -m pip install --quiet --no-deps --force-reinstall oneccl-cpu==$(ONECCL)
	touch $@

.PRECIOUS: .tools/nccl/%/.installed
.tools/nccl/%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(version-pip) --editable $(if $(filter newest,$*),'.[test-nccl-newest]' --upgrade torch,'.[test-nccl]' torch==$*)
	$(call speed-up-imports,$(@D))
	touch $@

.tools/nccl/%/stand-in/libcuda.so.1: .tools/nccl/%/.installed $(wildcard tests/gpu/stand_in/*)
	mkdir -p $(@D)
	$(CXX) -std=c++20 -shared -fPIC -pthread -o $@ $(filter %.cpp,$^) \
	    $$(printf -- '-I %s ' $(<D)/lib/python*/site-packages/nvidia/*/include)

version-pip = $(@D)/bin/python -m pip install --quiet --no-compile
dask-pin = $(if $(filter $(OLDEST),$*),==$(OLDEST_DASK))

.PRECIOUS: .tools/versions/%/.installed
.tools/versions/%/.installed: pyproject.toml
	test -x $(@D)/bin/torchrun || $(MICROMAMBA) create --quiet --yes --prefix $(abspath $(@D)) \
	    --override-channels --channel conda-forge \
	    pip python=$(word 1,$(subst -, ,$*)) 'pytorch=$(word 2,$(subst -, ,$*))=cpu*'
	$(version-pip) --editable '.[test,dask]' 'dask$(dask-pin)'
	$(call speed-up-imports,$(@D))
	touch $@

.tools/versions/%/.dataframes: .tools/versions/%/.installed
	$(version-pip) 'dask[array,dataframe]$(dask-pin)'
	touch $@
