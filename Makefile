PYTHON ?= python3
TORCH ?= torch==2.13.0
PADDLE ?= paddlepaddle==3.3.*
VENV := .venv
BIN := $(VENV)/bin
# pip compiles one file at a time, and the packages' own tests too. A few files are no valid Python.
COMPILE_PACKAGES := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib || true
PACED := tests/execute tests/turns

.PHONY: demo test test-quick lint tools

demo: $(VENV)/.product
	$(BIN)/trainpace demo

# tests/conftest.py says which tests are quick.
test-quick: $(VENV)/.quick
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --quick -n 2 -q -rfE

# Tests start trainpace hundreds of times, so compile it once even if Python may not save bytecode.
# Most tests spend much of their time waiting. Those that pause and time processes get more room.
test: tools
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,$(PACED))
	$(BIN)/pytest -n 2 $(PACED)

tools: $(VENV)/.tools $(VENV)/paddle/.ready

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trainpace needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.quick: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/.product: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable .
	$(COMPILE_PACKAGES)
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(COMPILE_PACKAGES)
	touch $@

# The rival framework has an environment of its own, as it would in a suite.
$(VENV)/paddle/.ready: | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(VENV)/paddle
	$(VENV)/paddle/bin/pip install --quiet '$(PADDLE)' || echo "without Paddle, its tests will skip"
	touch $@
