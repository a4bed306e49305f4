# Each target makes what it needs. PYTHON and VENV choose the interpreter and its environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: map test slow thorough lint examples notebooks wheel benchmarks gpu

map: $(VENV)/.package
	$(BIN)/adaptivectl roa chain --out results --overwrite

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal -q

slow: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal -q -m 'slow and not thorough'

thorough: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal -q -m thorough

examples: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --dist worksteal -q -m examples

notebooks: $(VENV)/.test
	PATH=$(abspath $(BIN)):$$PATH python notebooks/execute.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir=/dev/null
	$(BIN)/lint-imports

# Builds the wheel, and runs the command line from it, away from this checkout.
wheel: $(VENV)/.package
	rm -rf dist
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python
	$(INSTALL) --no-deps --target dist/installed dist/*.whl
	test -f dist/installed/adaptivectl/py.typed
	cd dist && PYTHONPATH=installed installed/bin/adaptivectl roa chain --out chain
	cd dist && PYTHONPATH=installed installed/bin/adaptivectl reproduce ball-beam --out papers

benchmarks: $(VENV)/.peers
	$(BIN)/python benchmarks/all.py

gpu: $(VENV)/.gpu-peers
	$(BIN)/python benchmarks/gpu.py

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.peers $(VENV)/.gpu-peers: $(VENV)/.%: $(VENV)/.package
	$(INSTALL) --group $*
	touch $@
