PYTHON ?= python3
BIN := .venv/bin
# The directory of real tables that benchmarks read; docs/benchmarks.md lists them.
DATA ?= ../shared/data
# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-system lint docs bench bench-all gpu-check maneuvers tune ui evaluate promote

install: .venv/installed-dev

.venv/installed-%: pyproject.toml constraints.txt
	@echo "Installing into .venv, which takes a few minutes the first time."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch --editable ".[$*]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-system: install .venv/installed-system
	$(BIN)/pytest -m system --numprocesses 2 --dist worksteal -rs --durations 20

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/build_api.py

bench: install
	$(BIN)/python benchmarks/speed.py $(DATA) $(PARTS)

bench-all: bench .venv/installed-bench
	for name in waits interfaces scale shapes own_data recognition dependence quality refit production kernel_count ablation faults; do $(BIN)/python benchmarks/$$name.py $(DATA) || exit; done

gpu-check: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest tests/objectives/test_batched_networks.py tests/studies/test_concurrent_training.py -k "cuda or gpu"
	$(BIN)/python benchmarks/gpu.py --seconds 3
	$(BIN)/python benchmarks/gpu_networks.py

maneuvers: install
	cd examples && ../$(BIN)/python -m maneuvers $(if $(TLE),--tle "$(abspath $(TLE))")

# Shortcuts for studies in this directory: make tune FILE=rows.csv TARGET=label, then make ui STUDY=rows.
tune: install
	$(BIN)/sealtune tune "$(FILE)" --target "$(TARGET)" $(if $(STUDY),--name "$(STUDY)") $(ARGS)

ui: install
	$(BIN)/sealtune ui $(if $(STUDY),"$(STUDY)")

evaluate: install
	$(BIN)/sealtune test "$(STUDY)"

promote: install
	$(BIN)/sealtune promote "$(STUDY)" $(ARGS)
