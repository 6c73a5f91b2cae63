PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint site

# make demo PHOTOS=folder uses your own pictures.
demo: $(VENV)/installed
	$(BIN)/python tutorials/demo.py $(if $(PHOTOS),--photos "$$PHOTOS")

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link fails the build.
site: $(VENV)/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt --editable .
	touch $@
