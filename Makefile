PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Many tests wait for a daemon or a server, so there are more workers than cores.
TEST_WORKERS ?= 4
# pip compiles nothing, and Python caches the bytecode of only the modules that it imports.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test coverage reference benchmark

demo: .venv/.installed
	$(BIN)/carrot etl --config configs/demo.yml
	cd examples/synthea && ../../$(BIN)/carrot etl --config config.yml

test: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n $(TEST_WORKERS) --dist worksteal

# Prints the lines that no test runs. For part of the suite: make coverage TESTS=tests/load
coverage: .venv/.dev-installed
	$(BIN)/pytest -n $(TEST_WORKERS) --dist worksteal --cov=carrot --cov-report=term-missing:skip-covered $(TESTS)

reference: .venv/.installed
	$(BIN)/python -m carrot.cli.reference_page > docs/reference.md

benchmark: .venv/.dev-installed
	$(BIN)/python -m benchmarks.main_job
	$(BIN)/python -m benchmarks.whole_etl
	$(BIN)/python -m benchmarks.real_files
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.inputs
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.changes
	$(BIN)/python -m benchmarks.safeguards
	$(BIN)/python -m benchmarks.pseudonymise
	$(BIN)/python -m benchmarks.databases
	$(BIN)/python -m benchmarks.assets
	$(BIN)/python -m benchmarks.climate
	$(BIN)/python -m benchmarks.socrata

.venv/.installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(PIP_INSTALL) --editable '.[dev,climate,cluster,stats]'
	touch $@
