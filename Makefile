PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test llama lint quick chaos bench

help:
	@echo "make demo    serve three small models on the CPU (ARGS='--port 8081' passes options)"
	@echo "make test    ruff, mypy and every test"
	@echo "make llama   compile the llama.cpp that the tests use, once (LLAMA_CPP_BIN names your own)"
	@echo "make quick   the unit tests only"
	@echo "make chaos   100,000 requests against failing backends"
	@echo "make bench   the benchmarks"

demo: $(VENV)/demo.installed
	@$(BIN)/llama-dealer demo $(ARGS)

test: lint llama
	$(BIN)/pytest $(ARGS)

llama: $(VENV)/dev.installed
	@$(BIN)/python -m tests.support.llama_build

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

quick: $(VENV)/dev.installed
	$(BIN)/pytest tests/unit $(ARGS)

chaos: $(VENV)/dev.installed
	CHAOS_REQUESTS=100000 $(BIN)/pytest tests/process/test_chaos.py $(ARGS)

bench: llama
	$(BIN)/python -m bench $(ARGS)

# The stem is an extra of pyproject.toml.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing llama-dealer[$*] into $(VENV)"
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
