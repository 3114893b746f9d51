PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# uv finds or fetches that Python. If it is not installed, a copy is kept beside the environment.
UV ?= $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),$(VENV)-uv/bin/uv)
# Commands start sooner once every module is compiled. A single run, as in CI, sets this to nothing.
INSTALL ?= --compile-bytecode

.PHONY: demo test test-all lint install

demo: install
	$(BIN)/jaxsure demo

# The plugin's tests run in a separate process, since software OpenGL can crash a long-lived one.
test: SELECTED = -m "not slow"
test test-all: install
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --ignore=tests/napari $(SELECTED)
	$(BIN)/python -m pytest tests/napari

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: setup.py .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet $(INSTALL) --python $(VENV) --editable ".[dev]"
	touch $@

$(VENV)-uv/bin/uv:
	python3 -m venv $(VENV)-uv
	$(VENV)-uv/bin/python -m pip install --quiet uv
