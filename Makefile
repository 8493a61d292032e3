PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*.* csrc/*/*)
NATIVE := $(CSRC) setup.py
CPP := $(CSRC) $(wildcard tests/native/*.cpp)

.PHONY: demo test lint tidy format bench stress interpreters aarch64

demo: .venv/gilmon
	$(BIN)/python examples/train.py

test: .venv/tools
	$(BIN)/python -m compileall -q gilmon
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

tidy: .venv/tools
	ls $(filter %.cpp,$(CSRC)) | xargs -P 2 -I FILE $(BIN)/clang-tidy --quiet FILE -- -std=c++17 -I csrc \
	    $$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g')

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

bench: .venv/tools
	$(BIN)/python -m benchmarks $(ARGS)

stress: .venv/tools
	GILMON_STRESS_SECONDS=1200 $(BIN)/python -m pytest -s tests/capture/test_stress.py

interpreters aarch64:
	bash .ci/$@

.venv/base:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/torch.txt
	touch $@

.venv/gilmon: .venv/base pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --editable '.[torch]'
	touch $@

.venv/tools: .venv/gilmon requirements/tools.txt
	$(BIN)/pip install --quiet -r requirements/torch.txt -r requirements/tools.txt
	touch $@
