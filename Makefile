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
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: serve rehearse soak pace saturation test test-slow lint lock install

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

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadgroup

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

install: $(INSTALLED)

# Without bytecode, every one of the server's processes takes twice as long to import vLLM.
$(INSTALLED): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	touch $@

-include k8s/targets.mk
