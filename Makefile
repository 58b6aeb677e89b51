PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The strict editable install is a tree of links, which mypy can follow. A new file needs a new link,
# so the install depends on the folders.
EDITABLE := --config-settings editable_mode=strict --editable
# As pip does for any other install. Python may have been told to write no bytecode itself.
PRECOMPILE := $(BIN)/python -m compileall -q build/__editable__.devir-*
FOLDERS := $(shell find api dialect frontend lowering runtime -type d -not -name __pycache__)
# The ends of the range in pyproject.toml and frontend/torch_internals.py.
TORCH_VERSIONS := 2.11 2.16

.PHONY: help install demo test conformance test-models test-soak test-fuzz test-stateful test-torchrun test-install test-torch-versions gpu-check lint format docs bench clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml setup.py $(FOLDERS) | $(BIN)/python
	$(INSTALL) $(EDITABLE) .
	$(PRECOMPILE)
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/.base
	$(INSTALL) $(EDITABLE) '.[dev]'
	$(PRECOMPILE)
	@touch $@

.venv/.bench: pyproject.toml constraints.txt | .venv/.base
	$(INSTALL) $(EDITABLE) '.[bench]'
	$(PRECOMPILE)
	@touch $@

install: .venv/.base .venv/.dev ## Build the development environment in .venv

demo: .venv/.base ## Show a small program before and after two passes, and run it; needs no PyTorch
	$(BIN)/python examples/demo.py

test: install ## Run pytest and lit; needs no GPU and no model
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=8
	$(BIN)/lit -sv test/lit examples/extension

conformance: install ## Run PyTorch's OpInfo database against eager; see ARGS=--help
	PYTHONPATH=test $(BIN)/python -m conformance $(ARGS)

test-models: install ## Compare pretrained models with eager PyTorch; downloads them
	$(BIN)/pytest -q -m models

test-soak: install ## Check that memory stays flat and that Ctrl-C is safe; takes minutes
	$(BIN)/pytest -q -m soak

test-fuzz: install ## Run the random programs and the readers' fuzzers at length; PROGRAMS sets how long
	DEVIR_TEST_PROGRAMS=$(or $(PROGRAMS),3000) $(BIN)/pytest -q test/fuzz test/lowering/test_random_programs.py test/lowering/linalg \
		test/lowering/backends/cuda/test_kernels.py::test_random_programs

test-stateful: install ## Compare random stateful modules with eager PyTorch; SEEDS="0 5000" is the range
	DEVIR_CACHE_SIZE=0 PYTHONPATH=test $(BIN)/python -m support.stateful_programs $(or $(SEEDS),0 5000)

test-torchrun: install ## Run the sharded example on two local ranks
	$(BIN)/pytest -q -m torchrun

test-install: install ## Install the last commit as a wheel and by git URL, on each of DEVIR_TEST_PYTHONS
	$(BIN)/pytest -q -m install

test-torch-versions: $(TORCH_VERSIONS:%=test-torch-%) ## Test the front end on the oldest and newest PyTorch

# Each has an environment of its own, of several GB.
test-torch-%:
	$(PYTHON) -m venv build/torch-$*
	build/torch-$*/bin/python -m pip install --quiet '.[dev]' 'torch==$*.*' $$(grep '^transformers' constraints.txt)
	build/torch-$*/bin/pytest -q test/frontend

gpu-check: install ## Check and time devir on this machine's GPU
	$(BIN)/python benchmarks/gpu_check/run.py

lint: install ## Run ruff and mypy, and check the import directions
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	cd .venv && bin/mypy --config-file ../pyproject.toml -p devir

format: install ## Format the code
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

docs: install ## Regenerate the references of the ops, the passes and the host dialect
	$(BIN)/python docs/generate.py

bench: .venv/.base .venv/.bench ## Time devir beside its peers; keep the machine idle
	$(BIN)/python benchmarks/run.py $(ARGS)

clean: ## Remove the environment and build outputs
	rm -rf .venv build *.egg-info
