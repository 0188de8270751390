# Every target sets up .venv first, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TEST_READY := .venv/.test-ready

.PHONY: demo test test-slow test-deepspeed lint

demo: $(READY)
	$(BIN)/loraga demo

test: $(TEST_READY)
	$(BIN)/pytest -n 2 -m "not slow and not deepspeed"

test-slow: $(TEST_READY)
	$(BIN)/pytest -m slow

test-deepspeed: $(TEST_READY)
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet deepspeed==0.20.3
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m deepspeed

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

# Apart from the rest, because once torchao is installed it prints warnings in every program.
$(TEST_READY): $(READY)
	$(BIN)/pip install --quiet torchao==0.18.0
	touch $@
