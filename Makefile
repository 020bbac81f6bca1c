PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
# What `make run` installs.
EXTRA := $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda || echo node)
STUBS_OUT ?= proto
# A file's tests share their servers, so each file stays with one worker.
# They start many processes, and without cached bytecode each would compile the source again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: install run test test-system test-models gpu-wheels gpu-check bench census soak faults lint format stubs

install: $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# `dev` includes the other extras, so `make run` then has nothing to install.
$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps nvidia-cutlass  # tests read its headers
	touch $@ $@-node $@-cuda

# pip prefers torch's CPU build wherever one of its indexes has it, so on a machine without a GPU
# name such an index in PIP_EXTRA_INDEX_URL. The usual build for Linux brings gigabytes of CUDA.
$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	touch $@

run: $(VENV)/installed-$(EXTRA)
	$(BIN)/kvplane serve $(MODEL) $(ARGS)

test: install
	$(PYTEST) -m 'not system and not large' $(ARGS)

test-system: install
	$(PYTEST) -m system $(ARGS)

test-models: install
	$(BIN)/pytest -m large $(ARGS)

gpu-wheels: install
	$(BIN)/python tests/gpu_wheels.py $(ARGS)

# It installs nothing, so that it runs on a GPU machine with no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tests/gpu_check.py $(ARGS)

bench: install
	$(BIN)/python benchmarks/bench.py $(ARGS)

census: install
	OMP_NUM_THREADS=1 $(BIN)/python tests/census.py $(ARGS)

soak: install
	$(BIN)/python tests/soak.py $(ARGS)

faults: install
	$(BIN)/python tests/plant_faults.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: install
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=proto \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) proto/kvplane/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=proto \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		proto/kvplane/v1/scheduler.proto proto/kvplane/v1/inference.proto
