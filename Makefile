# Every target sets up .venv by itself. To choose the interpreter: make PYTHON=python3.12 ...
BIN := .venv/bin
EDGE := $(BIN)/minicpm-edge

.PHONY: demo chat test test-slow lint

demo: .venv/.run
	@$(BIN)/python -m bench.demo $(ARGS)

chat: .venv/.run
	@$(EDGE) chat $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 2 $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.run: pyproject.toml
	@PYTHON="$(PYTHON)" sh .ci/install ".[cpu]"
	@touch $@

# The last two serve only the tests of the docs' examples, and are no dependency of ours.
.venv/.dev: pyproject.toml
	@PYTHON="$(PYTHON)" sh .ci/install ".[cpu,dev]" PySide6-Essentials pyinstaller
	@touch $@ .venv/.run
