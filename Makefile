PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct

BIN := .venv/bin
PROGRAMS := $(abspath .venv/programs)
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt $(PIP_FLAGS)

# The tests start hundreds of processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-deploy lint cross-compile docs models cluster sanitize sanitize-gpu

serve: .venv/installed
	exec $(BIN)/headrace serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The tests that need outside programs, and skip without them.
test-deploy: .venv/installed-dev $(PROGRAMS)/conda/bin/helm $(PROGRAMS)/usr/bin/promtool
	command -v chromium || command -v chromium-browser || \
		{ apt-get update && apt-get install --yes --no-install-recommends chromium; }
	$(INSTALL) --quiet playwright
	PATH="$(PROGRAMS)/conda/bin:$(PROGRAMS)/usr/bin:$$PATH" OMP_NUM_THREADS=1 \
	$(BIN)/pytest -rs tests/deploy tests/serving/test_page.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

cross-compile: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto tests/platforms/*/test_cross_compile.py --all-targets $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m tests.cli.settings_page

models: .venv/installed-dev
	$(BIN)/python -m tests.models.adapter.catalogue

cluster: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/serving/cluster/check_on_ray.py $(ARGS)

sanitize: .venv/installed-dev
	CC="gcc -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	$(BIN)/pytest tests/platforms/cpu --deselect tests/platforms/cpu/test_build.py $(ARGS)

sanitize-gpu: .venv/installed-dev
	$(BIN)/python -m tests.platforms.gpu.sanitize $(ARGS)

$(PROGRAMS)/conda/bin/helm:
	micromamba create --yes --quiet --prefix $(PROGRAMS)/conda --channel conda-forge kubernetes-helm docker-compose

# Unpacked and not installed, since installing would start it as a service.
$(PROGRAMS)/usr/bin/promtool:
	mkdir -p $(PROGRAMS)
	apt-get update
	cd $(PROGRAMS) && apt-get download prometheus && dpkg --extract prometheus_*.deb . && rm prometheus_*.deb

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Headrace needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# Triton is pinned here and not in constraints.txt, because torch's GPU builds pin their own.
# pip keeps one core busy, so another compiles what most of the tests' processes import.
.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) torch
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/python -m compileall -qq $(foreach name,torch sympy triton,.venv/lib/*/site-packages/$(name)) & \
	$(INSTALL) --editable '.[dev]' && wait
	touch .venv/installed $@
