# Every target sets up .venv by itself. To choose the interpreter: make PYTHON=python3.12 ...
BIN := .venv/bin
EDGE := $(BIN)/minicpm-edge

.PHONY: demo chat race test test-long test-slow lint

demo: .venv/.run
	@$(BIN)/python -m bench demo $(ARGS)

chat: .venv/.run
	@$(EDGE) chat $(ARGS)

race: .venv/.run
	@$(BIN)/python -m bench race $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

test-long: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "long and not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/examples tests/api/typed.py
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cpp' '*.h')
	$(BIN)/python -m tests.kernels.strict_build

.venv/.run: pyproject.toml
	@PYTHON="$(PYTHON)" sh .ci/install .
	@touch $@

# The last two serve only the tests of the docs' examples, and are no dependency of ours.
.venv/.dev: pyproject.toml
	@PYTHON="$(PYTHON)" sh .ci/install ".[dev,mcp]" PySide6-Essentials pyinstaller
	@touch $@ .venv/.run
