PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/installed
	$(BIN)/tirsched demo

test: .venv/installed-for-tests
	$(BIN)/pytest -n auto $(PYTEST_ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests compile the CUDA that they generate, with or without a GPU.
.venv/installed-for-tests: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev,cuda]'
	touch $@ .venv/installed
