PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*.* csrc/*/*)
NATIVE := $(CSRC) setup.py
CPP := $(CSRC) $(wildcard tests/native/*.cpp tests/rig/*.cpp tests/rig/*.h)

PACKAGE := $(shell find gilmon -name '*.py' -o -name '*.css') pyproject.toml
# With QUICK=1 each version runs once: 3.10 with the oldest torch, and 3.11 in `make test`.
INTERPRETERS := 3.10-oldest 3.12-torch 3.13-shared 3.14 3.15 \
    3.13-free-threaded 3.14-free-threaded $(if $(QUICK),,3.10-shared 3.11-debian)

.PHONY: demo test test-all sanitizers lint tidy format bench stress environments interpreters aarch64 rig wheels

demo: .venv/gilmon
	$(BIN)/python examples/train.py

test: .venv/tools
	$(BIN)/python -m compileall -q gilmon
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -n 2 --dist worksteal
endif

test-all:
	$(MAKE) test ARGS="-n 2 --dist worksteal --thorough"
	$(MAKE) --jobs 2 --output-sync=target lint tidy sanitizers aarch64 interpreters

sanitizers: sanitize-address sanitize-thread

sanitize-%: .venv/tools
	bash .ci/sanitizers $*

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
	GILMON_STRESS_SECONDS=1200 $(BIN)/python -m pytest -s tests/capture/test_totals.py -k long_monitor

environments: $(INTERPRETERS:%=.envs/%/installed)

interpreters: $(INTERPRETERS:%=test-on-%)

test-on-%: .envs/%/installed
	bash .ci/interpreters test $*

test-on-3.13-free-threaded: .venv/tools

# The wheel is for $(PYTHON), and for Linux systems whose glibc is no older than this one's.
wheels: .venv/tools
	rm -rf build/wheels
	$(BIN)/pip --python "$$(command -v $(PYTHON))" wheel --quiet --no-deps --wheel-dir build/wheels .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheels/*.whl

rig:
	bash .ci/rig tests/rig tests/gpu

aarch64: .venv/tools
	bash .ci/aarch64

.PRECIOUS: .envs/%/installed
.envs/%/installed: $(NATIVE) $(PACKAGE)
	bash .ci/interpreters install $*
	touch $@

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
