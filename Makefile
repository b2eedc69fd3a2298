PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test quick lint venv llama downloads chaos bench

help:
	@echo "make demo    serve three small models on the CPU (ARGS='--port 8081' passes options)"
	@echo "make test    ruff, mypy and every test; the first run compiles llama.cpp"
	@echo "make quick   the unit tests, less the random histories"
	@echo "make llama   compile the llama.cpp that the tests use (LLAMA_CPP_BIN names your own)"
	@echo "make chaos   100,000 requests against failing backends"
	@echo "make bench   the benchmarks"

demo: $(VENV)/demo.installed
	@$(BIN)/llama-dealer demo $(ARGS)

test: lint llama downloads
	$(BIN)/pytest $(ARGS)

quick: venv
	$(BIN)/pytest tests/unit --numprocesses 2 --ignore tests/unit/test_scheduler_histories.py $(ARGS)

lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

venv: $(VENV)/dev.installed

# These two keep what they make in the cache folder, and do nothing the next time.
llama: venv
	@$(BIN)/python -m tests.support.llama_build

downloads: venv
	@$(BIN)/python -m tests.support.downloads

chaos: venv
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
