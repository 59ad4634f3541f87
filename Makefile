# PYTHON makes the environment in VENV, with the extras in EXTRAS and any further requirements in ALSO.
PYTHON ?= python3
VENV ?= .venv
GPU_JAX ?= 0.11.2
GPU_VENV ?= .venv-gpu
EXTRAS ?= test
ALSO ?=
# Which cases of each long crossing the tests run: `--sample N` for another sample, or `--whole` for all.
CASES ?=

comma := ,
BIN := $(VENV)/bin
READY := $(VENV)/ready-$(subst $(comma),-,$(EXTRAS))
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(CASES)

.PHONY: setup run test test-slow test-next test-whole test-sweep test-sharded test-huge
.PHONY: setup-gpu-compile test-gpu-compile lint docs bench

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[$(EXTRAS)]' $(ALSO)
	touch $@

run: setup
	$(BIN)/xlaops check

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m "slow and not huge"

# As the next JAX may be: a jaxlib that is newer than any tested, and then the switches that JAX has announced.
# `jax_scan3` is left out: its scan has no gradient and no vmap yet.
test-next: setup
	FAKE_NEWER_JAXLIB=1 $(PYTEST) --one-in 3
	JAX_REMAT3=1 JAX_CUSTOM_VJP3=1 JAX_CUSTOM_JVP3=1 JAX_REMAT_BARRIER_NO_COTANGENTS=1 $(PYTEST) --one-in 2 \
		tests/contract/test_transformations.py tests/state/test_training.py tests/runtime tests/sparse tests/rewrite

test-whole:
	$(MAKE) test test-slow test-next test-gpu-compile CASES=--whole

test-sweep: setup
	HYPOTHESIS_PROFILE=sweep $(PYTEST) tests/oracles tests/inputs

test-sharded: setup
	seq 0 500 4500 | xargs -P 2 -I FIRST $(BIN)/python -m tests.sharding.sweep FIRST 500

setup-gpu-compile:
	$(MAKE) setup VENV=$(GPU_VENV) EXTRAS=test,gpu-compile ALSO="jax==$(GPU_JAX) jax-cuda13-plugin==$(GPU_JAX)"

test-gpu-compile: setup-gpu-compile
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 $(CASES) -m "slow or not slow" tests/gpu

test-huge: setup
	$(BIN)/python -m pytest -q -m huge

lint:
	$(MAKE) setup EXTRAS=test,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs:
	$(MAKE) setup EXTRAS=test,dev
	$(BIN)/mkdocs build --strict

bench: setup
	$(BIN)/python -m bench
