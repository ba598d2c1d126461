PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-versions test-vllm lint

run: $(READY)
	$(BIN)/python examples/first_run.py

# Each worker holds a CUDA context and a compiler, so more than 8 gain little.
test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

test-versions:
	PYTHON=$(PYTHON) .ci/versions $(ARGS)

test-vllm:
	PYTHON=$(PYTHON) .ci/vllm $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p twofold
	$(BIN)/mypy examples twofold_vllm.py
	$(BIN)/lint-imports

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps -e .
	touch $@
