PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.ready
# Each file of tests runs whole in one of these processes, so that its tests share their ranks and servers.
WORKERS ?= 2
PARALLEL := --numprocesses $(WORKERS) --dist loadfile
# The tests start many processes, which would otherwise each compile the source again.
unexport PYTHONDONTWRITEBYTECODE
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow test-gpu test-engine test-lowest test-install tools lint format schemas reference bench

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/datastream train examples/chats.jsonl --model $(DEMO_MODEL) --out runs/demo --epochs 3 --batch-size 4 --lr 1e-4

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "not slow"

# Kills, fuzzing, compilers, the longer property tests, and most of what needs several ranks.
test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m slow

# Random models against a plain loop, and then 30 steps beside TRL, with a report in runs/test-gpu.md.
# It needs no network. Without a GPU it runs what a CPU can.
test-gpu: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -k "gpu or varlen" tests/gpu tests/model tests/stream/test_loader.py
	HF_HUB_OFFLINE=1 $(BIN)/python -m tools.bench.gpu_report runs/test-gpu.md

# The recorder against your own engine. docs/online-rl.md explains URL, MODEL and WEIGHTS.
test-engine: $(READY)
	@test -n "$(URL)" || { echo "Give the engine's address: make test-engine URL=http://127.0.0.1:8000"; exit 1; }
	ENGINE_URL="$(URL)" ENGINE_MODEL="$(MODEL)" ENGINE_WEIGHTS="$(WEIGHTS)" $(BIN)/pytest -rsP tests/engine/test_any_engine.py

# The newest supported Python, with the lowest version of each dependency. PyPI's torch takes several GB.
test-lowest: .venv-lowest/.ready
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest $(PARALLEL) -m "not slow"

.venv-lowest/.ready: pyproject.toml
	micromamba create --yes --quiet --prefix ./.venv-lowest --channel conda-forge python=3.13 pip
	.venv-lowest/bin/python tools/lowest.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[test]"
	touch $@

test-install:
	PYTHON=$(PYTHON) tools/check_install.sh

# The S3 server of the object storage tests, which skip without it.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --yes --quiet --prefix ./.tools --channel conda-forge seaweedfs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: $(READY)
	$(BIN)/python -m tools.export_schemas

reference: $(READY)
	$(BIN)/python -m tools.export_reference

# For some of them: make bench ARGS="loading wire"
bench: $(READY) .peers
	$(BIN)/python -m tools.bench $(ARGS)

.peers: tools/bench/peers.txt | $(READY)
	$(BIN)/pip install --upgrade --no-deps --target $@ --requirement $<
	touch $@

# The library alone, which is all that the demo needs.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# With every extra, the tools for development, and the libraries that the tests compare with.
$(READY): pyproject.toml constraints.txt tests/interop/torchtitan.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --no-deps --requirement tests/interop/torchtitan.txt
	touch $@ $(INSTALLED)
