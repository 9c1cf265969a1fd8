# Every target sets up what it needs in $(VENV). ARGS goes to the command that it runs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that fits the first GPU: CUDA 13 needs driver 580 and compute capability 7.5,
# CUDA 12 needs driver 525. `make demo CUDA=` installs for the CPU alone.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', *' 'NR == 1 { \
		if ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) print "cuda13"; \
		else if ($$1 + 0 >= 525) print "cuda12" }')
endif

comma := ,
EXTRAS := dev$(if $(CUDA),$(comma)$(CUDA))
INSTALLED := $(VENV)/installed-$(or $(CUDA),cpu)

.PHONY: demo test test-system test-optimized lint docs benchmark setup

demo: setup
	$(BIN)/hvp spectrum models/demo.py --out out/demo $(ARGS)

# Without preallocation, the workers can share one GPU. Idle BLAS threads would spin on each other's
# cores. A worker that has a whole file compiles what its tests share only once.
PYTEST := XLA_PYTHON_CLIENT_PREALLOCATE=false OMP_NUM_THREADS=1 \
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

test: setup
	$(PYTEST) -m "not system" $(ARGS)

test-system: setup
	$(PYTEST) -m system $(ARGS)

# The other targets turn XLA's optimizations off to save time, unless XLA_FLAGS is set.
test-optimized: setup
	XLA_FLAGS="$(XLA_FLAGS)" $(PYTEST) -m optimized $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs out/site $(ARGS)

benchmark: setup
	$(BIN)/python -m benchmarks $(ARGS)

setup: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hvp needs Python 3.11 or newer: name one with PYTHON=, as in make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/pip
	@echo "Installing hvp[$(EXTRAS)] into $(VENV); the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	@touch $@
