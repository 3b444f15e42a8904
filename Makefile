# Each target installs what it needs, from pinned versions, into virtual environments in this folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c requirements/pins.txt
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(BIN)/txl-export demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.demo: pyproject.toml requirements/pins.txt requirements/demo.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) -r requirements/demo.txt
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/test.txt
	$(INSTALL) -r requirements/test.txt
	touch $@
