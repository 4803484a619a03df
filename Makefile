PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint unit integration

demo: .venv/demo.ready
	$(BIN)/fedsafe demo

test: lint unit integration

lint: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests' models are tiny, and on a busy machine threads would wait for each other.
unit integration: export OMP_NUM_THREADS = 1

unit: .venv/test.ready
	$(BIN)/pytest tests

# Real toolkits: Flower here, and the others in the environments that nox builds.
integration: .venv/test.ready
	$(BIN)/pytest integration_tests/flower
	$(BIN)/pytest integration_tests/openfedllm
	$(BIN)/nox

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,report]'
	touch $@

.venv/test.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,lab,report,tensorboard,dev]'
	touch $@ .venv/demo.ready
