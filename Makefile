VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# uv finds or downloads the interpreter in .python-version. If uv is not installed, pip puts a copy in .tools.
LOCAL_UV := .tools/bin/uv
UV ?= $(if $(shell uv --version 2>/dev/null),uv,$(LOCAL_UV))
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt

.PHONY: demo test lint api install

demo: $(VENV)/installed
	$(BIN)/diffplan compare hopper-medium

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest --numprocesses 2

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/build_api.py --check

api: $(VENV)/installed-dev
	$(BIN)/python docs/build_api.py

install: $(VENV)/installed

# Outside the checkout, so that pyenv does not apply .python-version to python3.
$(LOCAL_UV):
	cd / && python3 -m venv "$(CURDIR)/.tools"
	.tools/bin/python -m pip install --quiet uv

$(BIN)/python: | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv --quiet $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[video]'
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/installed
