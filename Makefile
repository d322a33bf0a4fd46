# Each MPI gets a virtual environment of its own: make test MPI=openmpi
MPI ?= mpich
PYTHON ?= python3
VENV = .venv-$(MPI)
BIN = $(VENV)/bin
NATIVE = mpicoll/transports/shm/native
BUILD_INPUTS = pyproject.toml setup.py $(wildcard $(NATIVE)/*)

.PHONY: demo test test-long test-cupy test-gpu lint bench clean

demo: $(VENV)/with-examples
	$(BIN)/mpicoll run -n 2 examples/kmeans.py $(DATA)

test: $(VENV)/with-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Takes 16 GiB of memory, and minutes.
test-long: $(VENV)/with-test
	TEST_LONG=1 $(BIN)/python -m pytest tests/engine/test_long.py $(PYTEST_ARGS)
	TEST_SANITIZER=thread $(BIN)/python -m pytest tests/native
	TEST_SANITIZER=address $(BIN)/python -m pytest tests/native

# Real CuPy, with no GPU: its NCCL binding runs over a stand-in library.
test-cupy: export PYTHONPATH = $(CURDIR)
test-cupy: $(VENV)/with-test .venv-cupy13/ready .venv-cupy14/ready
	.venv-cupy13/bin/python -m pytest -m real_cupy tests/gpu
	.venv-cupy14/bin/python -m pytest -m real_cupy tests/gpu

# Uses the Python at hand, and needs no network.
test-gpu:
	PYTHON=$(PYTHON) bash tests/gpu/on_hardware.sh

lint: $(VENV)/with-test
	$(BIN)/python -m pip install --quiet --disable-pip-version-check ruff mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for file in $(NATIVE)/*.c; do \
	  $(CC) -std=c11 -O3 -Wall -Wextra -Wshadow -Wconversion -Werror -c $$file -o /dev/null \
	    -isystem "$$($(BIN)/python -c 'import numpy; print(numpy.get_include())')" \
	    -isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
	  || exit 1; \
	done

bench: $(VENV)/with-plot
	$(BIN)/mpicoll bench --compare $(BENCH_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$(MPI),$*]'
	touch $@

.venv-cupy13/ready: CUPY = 13.6.*
.venv-cupy14/ready: CUPY = 14.*
.venv-cupy%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check mpich mpi4py \
	  pytest pytest-mpi hypothesis ml_dtypes 'cupy-cuda12x==$(CUPY)'
	touch $@

clean:
	rm -rf .venv-* build dist *.egg-info mpicoll/transports/shm/*.so
