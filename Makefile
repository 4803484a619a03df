BIN := .venv/bin

# Flower's simulation needs Ray, which has no build for Python 3.15 yet.
SUITABLE := -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 14))'
CANDIDATES := python3.14 python3 python3.13 python3.12 python3.11 python3.10
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p $(SUITABLE) 2>/dev/null && echo $$p && break; done)
NEEDED := Python 3.10 to 3.14 is needed, because Flower runs simulations on Ray, and Ray has no \
build for Python 3.15 yet.

# Modules are compiled on first import, not at installation, so Python must be free to cache them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint unit integration flower openfedllm other-environments suitable-venv

demo: .venv/demo.ready
	$(BIN)/fedsafe demo

# The longest jobs come first. Three run at once, because Flower's runtimes often wait.
test: .venv/test.ready
	$(MAKE) -j3 --output-sync=target flower unit other-environments lint openfedllm

lint: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests' models are tiny, and on a busy machine threads would wait for each other.
unit flower openfedllm other-environments: export OMP_NUM_THREADS = 1

unit: .venv/test.ready
	$(BIN)/pytest tests

# The newest Flower, and a stand-in for OpenFedLLM.
integration: flower openfedllm

flower: .venv/test.ready
	$(BIN)/pytest integration_tests/flower

openfedllm: .venv/test.ready
	$(BIN)/pytest integration_tests/openfedllm

# FedML and the oldest Flower, which can't share this environment.
other-environments: .venv/test.ready
	$(BIN)/nox

$(BIN)/pip:
	@$(or $(PYTHON),false) $(SUITABLE) || { \
		echo "$(NEEDED) Install Python 3.14, or name it with PYTHON=/path/to/python3.14." >&2; exit 1; }
	$(PYTHON) -m venv .venv

suitable-venv: | $(BIN)/pip
	@$(BIN)/python $(SUITABLE) || { \
		echo "$(NEEDED) The .venv folder has another version. Delete it, and try again." >&2; exit 1; }

.venv/demo.ready: pyproject.toml constraints.txt | suitable-venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,report]'
	touch $@

# uv installs these in a third of pip's time.
.venv/test.ready: pyproject.toml constraints.txt | suitable-venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt \
		-e '.[flower,lab,report,tensorboard,dev]'
	touch $@ .venv/demo.ready
