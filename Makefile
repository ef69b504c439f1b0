PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Python will byte-compile what is imported, which is a small part of torch.
export PIP_COMPILE = 0

.PHONY: demo test test-all lint docs benchmark accelerators tpu-counts

demo: $(VENV)/.examples
	$(BIN)/python examples/train_mnist.py

# Otherwise glibc hands freed arrays back to the kernel, and page faults slow the compilers down.
test test-all accelerators: export MALLOC_MMAP_THRESHOLD_ = 33554432
test test-all accelerators: export MALLOC_TRIM_THRESHOLD_ = 268435456
test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --quick

test-all: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.test
	$(BIN)/python -m benchmarks

# These compilers take over 1 GB and need Python 3.12 or later and Linux on x86-64, so they have their
# own environment.
accelerators: $(VENV)-accelerators/.installed
	$(VENV)-accelerators/bin/python -m benchmarks.accelerators

tpu-counts: $(VENV)-accelerators/.installed
	$(<D)/bin/python -m pip install -q "$$(sed -n 's/^jax==/jax[tpu]==/p' benchmarks/accelerators.txt)"
	$(<D)/bin/python -m benchmarks.accelerators --targets v5e

$(VENV)-accelerators/.installed: benchmarks/accelerators.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp file stands for the extra of its name.
$(VENV)/.examples $(VENV)/.test $(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(subst .,,$(@F))]"
	touch $@
