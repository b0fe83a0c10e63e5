PYTHON ?= python3
BIN := .venv/bin
CUDA_SOURCES := $(shell find hgemm reward -name '*.cuh' -o -name '*.cu')

.PHONY: run test lint

run: .venv/installed
	$(BIN)/gemmsmith train quickstart

test: lint
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
