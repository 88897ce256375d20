PYTHON ?= python3
BIN := .venv/bin
# CUDA 13 needs driver 580 and compute capability 7.5. Without a GPU the tests still compile the CUDA families.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F, \
	'/^[0-9]/ { gpus++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old++ } END { print old ? "cuda12" : gpus ? "cuda" : "nvrtc" }')
# PyPI's torch is for CUDA 13.
TORCH_INDEX := $(if $(filter cuda12,$(CUDA_EXTRA)),--extra-index-url https://download.pytorch.org/whl/cu126)
EXTRAS := dev,$(CUDA_EXTRA)
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: install test lint docs demo gpu-report library-model graph-model

install: $(INSTALLED)

# The GPU's tests run last and in one process, since a GPU may admit only one.
test: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist worksteal
ifneq ($(CUDA_EXTRA),nvrtc)
	$(BIN)/python -m pytest -m "gpu or hopper"
endif

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site, with no network. A broken link or anchor fails it.
docs: $(INSTALLED)
	$(BIN)/python -m mkdocs build

demo: $(INSTALLED)
	$(BIN)/python -m costmodel.cli.demo runs

# It installs nothing, so that it needs no network. STAGES="vendor host" runs only those.
gpu-report:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_report.py $(STAGES)

# Rebuilds the shipped model of library kernels. TABLES is a folder with NeuSight's and aiconfigurator's tables.
library-model: $(INSTALLED)
	$(BIN)/costmodel import source=$(TABLES) out=runs/library-tables
	$(BIN)/costmodel train runtime=pytorch dataset=runs/library-tables out=datasets/models/library \
		model.epochs=5 model.layers=1 model.batch_size=512

# Rebuilds the shipped graph model. TABLES is timm's `results` folder, and timm must be installed.
graph-model: $(INSTALLED)
	$(BIN)/python benchmarks/timm_traces.py $(TABLES) 900
	$(BIN)/python benchmarks/graph_model.py train $(TABLES) datasets/models/networks/graph

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile $(TORCH_INDEX) torch==2.13.0 -e ".[$(EXTRAS)]"
	touch $@
