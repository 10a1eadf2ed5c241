# Every target sets up what it needs. Choose the interpreter with `make test PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin

.PHONY: demo quick test notebooks lint docs benchmark

demo: $(VENV)/base.done
	$(BIN)/bellmax train --agent=iqn --env=CartPole-v1 --out=runs/demo
	@echo "The learning curve is in runs/demo/curve.png."

quick: $(VENV)/dev.done
	$(BIN)/pytest -q -n 2 --dist=worksteal -m "not slow"

test: $(VENV)/dev.done
	$(BIN)/pytest -q -n 2 --dist=worksteal

notebooks: $(VENV)/dev.done
	BELLMAX_SCALE=0.002 XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python notebooks/execute.py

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
