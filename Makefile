# Every target sets up what it needs. Choose the interpreter with `make test PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
# Python 3.13 comes from conda-forge, unless you name your own: `make colab PYTHON313=python3.13`.
CONDA313 := .venv-python313
PYTHON313 ?= $(CONDA313)/bin/python
# The extra for this machine's accelerator. For a TPU: `make accelerator EXTRA=tpu`.
EXTRA ?= $(if $(shell command -v nvidia-smi),cuda)
UV := .venv-uv/bin/uv

.PHONY: demo quick test test-all notebooks colab lowest newest lint docs benchmark accelerator

demo: $(VENV)/base.done
	$(BIN)/bellmax train --agent=iqn --env=CartPole-v1 --out=runs/demo
	@echo "The learning curve is in runs/demo/curve.png."

quick: $(VENV)/dev.done
	$(BIN)/pytest -q -n 2 --dist=worksteal -m "not slow and not exhaustive"

test: $(VENV)/dev.done
	$(BIN)/pytest -q -n 2 --dist=worksteal -m "not exhaustive"

test-all: test
	$(BIN)/pytest -q -n 2 --dist=worksteal -m exhaustive

notebooks: $(VENV)/dev.done
	BELLMAX_SCALE=0.002 XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python notebooks/execute.py

colab newest: $(UV) $(filter $(CONDA313)/%,$(PYTHON313))
	UV=$(UV) .ci/versions $@ $(PYTHON313)

lowest: $(UV)
	UV=$(UV) .ci/versions $@ $(PYTHON)

lint: $(VENV)/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.done
	$(BIN)/python -m mkdocs build --strict
	@echo "Open build/site/index.html."

benchmark: $(VENV)/base.done $(PEERS)/peers.done
	$(BIN)/python -m benchmarks.speed --peers=$(PEERS)/bin/python

accelerator: $(VENV)/accelerator.done
	$(BIN)/python -m benchmarks.accelerator

$(VENV)/accelerator.done: $(VENV)/base.done
	$(BIN)/python -m pip install -q -e '.[$(EXTRA:%=%,)minatar]' hypothesis pytest pytest-xdist
	touch $@

$(VENV)/base.done: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/dev.done: $(VENV)/base.done
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

$(PEERS)/peers.done: benchmarks/peers/speed.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

$(CONDA313)/bin/python:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set PYTHON313."; exit 1; }
	micromamba create -q -y -p $(abspath $(CONDA313)) -c conda-forge python=3.13
