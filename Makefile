PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint unit integration flower openfedllm other-environments

demo: .venv/demo.ready
	$(BIN)/fedsafe demo

test: lint
	$(MAKE) -j2 other-environments unit integration

lint: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests' models are tiny, and on a busy machine threads would wait for each other.
unit flower openfedllm other-environments: export OMP_NUM_THREADS = 1

unit: .venv/test.ready
	$(BIN)/pytest tests

# The newest Flower, and a stand-in for OpenFedLLM. They are two jobs, so that no core is left idle.
integration: flower openfedllm

flower: .venv/test.ready
	$(BIN)/pytest integration_tests/flower

openfedllm: .venv/test.ready
	$(BIN)/pytest integration_tests/openfedllm

# FedML and the oldest Flower, which can't share this environment.
other-environments: .venv/test.ready
	$(BIN)/nox

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,report]'
	touch $@

.venv/test.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,lab,report,tensorboard,dev]'
	touch $@ .venv/demo.ready
