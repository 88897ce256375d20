PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: install test lint demo gpu-report

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python -m costmodel.cli.demo runs

# It installs nothing, so that it needs no network. STAGES="vendor host" runs only those.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_report.py $(STAGES)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile torch==2.13.0 -e ".[$(EXTRAS)]"
	touch $@
