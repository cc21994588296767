PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, because many tests wait for a process.
TEST_JOBS ?= $(shell $(PYTHON) -c 'import os; print(os.cpu_count() + 1)')
NEWEST_PYTHON := 3.15
PYTEST_OPTIONS = -q -n $(TEST_JOBS) --dist worksteal

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

run: .venv/.run ## Run the daemon in the foreground
	@$(BIN)/wake-daemon run

demo: .venv/.run ## Show a Task, a crash and the totals, in a temporary directory
	@$(BIN)/wake-daemon demo

test: .venv/.dev ## Run the everyday tests
	$(BIN)/pytest $(PYTEST_OPTIONS)

test-integration: .venv/.dev ## Run the tests that start the installed command, tmux or PostgreSQL
	$(BIN)/pytest $(PYTEST_OPTIONS) -m 'integration and not slow'

test-all: .venv/.dev ## Run every test, also the slow ones: real Neo, real harnesses, crash audits
	$(BIN)/pytest -q -n auto -m ''

test-lowest: .cache/lowest/.dev ## Run all but the slow tests on the lowest declared dependencies
	.cache/lowest/bin/pytest $(PYTEST_OPTIONS) -m 'not slow'

test-newest: .cache/newest/.dev ## Run all but the slow tests on the newest supported Python
	.cache/newest/bin/pytest $(PYTEST_OPTIONS) -m 'not slow'

lint: .venv/.dev ## Check style, types and import directions
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev ## Simulate two million steps
	$(BIN)/python -m tests.simulation

bench: .venv/.dev ## Measure wake-daemon beside its peers
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,bench]'
	@touch $@ .venv/.run

.cache/lowest/.dev: .venv/.dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -c constraints.txt -e '.[dev,bench]'
	$(BIN)/uv pip install -q --python $(@D) --upgrade --resolution lowest-direct -r pyproject.toml --extra postgres
	@touch $@

# uv takes that Python from PATH, or downloads it.
.cache/newest/.dev: .venv/.dev
	$(BIN)/uv venv -q --clear --python $(NEWEST_PYTHON) $(@D) \
		|| { echo "Install Python $(NEWEST_PYTHON), for example from conda-forge, and put it on PATH"; exit 1; }
	$(BIN)/uv pip install -q --python $(@D) -c constraints.txt -e '.[dev,bench]'
	@touch $@

.PHONY: help run demo test test-integration test-all test-lowest test-newest lint soak bench
