# Every target sets up .venv first if it has to.

PYTHON ?= python3
NEWEST_PYTHON ?= $(PYTHON)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo quick test torch triton lint format dist installs oldest bounds clean

demo: $(READY)
	$(BIN)/python -m examples.demo

QUICK := tests/ir tests/passes/test_files.py tests/semantics tests/language tests/surface tests/codegen_ptx \
	tests/export/test_c_numbers.py tests/docs/test_pages.py tests/examples/test_demo.py

quick: $(READY)
	$(BIN)/python -m pytest -n auto -m "not gpu" $(QUICK)

test: $(READY)
	$(BIN)/python -m pytest -n auto

# Optional, since torch can be a download of gigabytes. The tests that need these skip without them.
torch: $(READY)
	$(INSTALL) torch==2.13.0 transformers safetensors jax

# Optional too. It is the emulator's oracle, and has a folder of its own, since torch pins another version.
triton: $(READY)
	$(INSTALL) --no-deps --upgrade --target $(VENV)/triton triton==3.9.0

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

dist: $(READY)
	$(BIN)/python -m hatchling build

installs: $(READY)
	$(BIN)/python -m tests.packaging wheel git

oldest: $(READY)
	$(BIN)/python -m tests.packaging oldest-compiler oldest-torch

bounds: $(READY)
	$(BIN)/python -m tests.packaging lowest beside newest-torch
	$(BIN)/python -m tests.packaging highest --python $(NEWEST_PYTHON)

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache build dist

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tiledsl needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]'
	touch $@
