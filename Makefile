PYTHON ?= python3
VENV ?= .venv
# Settings for `make serve`, as in: make serve ARGS="model=NAME adaptive_compute.enabled=true"
ARGS ?=
# What `serve run` runs: the builder, or a Serve config file.
APP ?= deployments:app
# What `make rehearse` pretends, as in: make rehearse GPUS=2 PRETEND="--kind A100 --speed 10"
GPUS ?= 1
PRETEND ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# tests/conftest.py forms the groups, and puts the longest first.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 20
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: serve rehearse soak pace saturation test test-slow test-ci test-wide lint lock install
.PHONY: capacity fairness several-models one-gpu-bundle test-one-gpu

serve: $(INSTALLED)
	exec $(BIN)/python -m deployments.local.loopback $(BIN)/serve run $(APP) $(ARGS)

rehearse: $(INSTALLED)
	exec $(BIN)/python -m tests.rehearsal --gpus $(GPUS) $(PRETEND) -- serve run $(APP) $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak $(ARGS)

pace: $(INSTALLED)
	$(BIN)/python -m tests.pace $(ARGS)

saturation: $(INSTALLED)
	$(BIN)/python -m tests.pace.saturation

several-models: $(INSTALLED)
	$(BIN)/python -m tests.pace.further_models
	$(BIN)/python -m tests.pace.several_models

capacity: $(INSTALLED)
	$(BIN)/python -m tests.capacity $(ARGS)

fairness: $(INSTALLED)
	$(BIN)/python -m tests.fairness $(or $(ARGS),one-group two-groups full-kv)

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not wide"

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not wide"

# Both of the above in one run, so that the quick tests use the time in which servers wait.
test-ci: $(INSTALLED)
	$(PYTEST) -m "not wide"

test-wide: $(INSTALLED)
	$(PYTEST) -m wide

# One file for a machine that has a GPU and PyTorch, but no vLLM. There: python dist/one_gpu.pyz
one-gpu-bundle: $(INSTALLED)
	$(BIN)/python -m tests.one_gpu.bundle dist/one_gpu.pyz

test-one-gpu: one-gpu-bundle
	$(BIN)/python dist/one_gpu.pyz

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra nixl --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

install: $(INSTALLED)

# Without bytecode, every one of the server's processes takes twice as long to import vLLM.
$(INSTALLED): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	touch $@

-include k8s/targets.mk
