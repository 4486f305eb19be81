PYTHON ?= python3
BIN := .venv/bin
# One thread each, or two workers' idle threads spin on each other's cores.
# Containers often turn bytecode off, and each of the tests' commands would compile the package.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-slow lint gpu-check bench

demo: .venv/base
	$(BIN)/mm-assets demo

test: .venv/dev
	$(PYTEST)

test-slow: .venv/dev .venv/oldest/ready .venv/beside/ready .venv/floor/ready
	$(PYTEST) -m slow --no-loadscope-reorder

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing: PYTHON is the environment to check, which needs no Dagster.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

bench: bench-table

# Options go in ARGS: make bench-encoding ARGS="--source DIR --overlay DIR"
bench-%: .venv/bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

EXTRAS_base :=
EXTRAS_dev := [dev,dask,s3,postgres,train]
# With s3, or LitData would bring a botocore that the tests' aiobotocore does not accept.
EXTRAS_bench := [bench,dask,s3,train]

# Each of these files says that a set of extras is installed.
.venv/base .venv/dev .venv/bench: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(EXTRAS_$*)"
	@touch $@

# A trainer's environment: UniAR's versions, and the reader's lower bounds. Python 3.11 or 3.12.
OLDEST_PYTHON ?= $(PYTHON)
.venv/oldest/ready: reader/pyproject.toml | $(BIN)/python
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet transformers==4.57.0 \
		$$(sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' $<)
	@touch $@

.venv/beside/ready: .venv/dev
	$(BIN)/python -m pip install --quiet --no-warn-script-location --prefix $(@D) --group beside
	@touch $@

# The oldest transformers that takes cached features, to put in front of the newest.
.venv/floor/ready: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) transformers==5.19.0
	@touch $@

bench-floor: .venv/floor/ready

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
