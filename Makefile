PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# What the GPU tests import, besides the usual packages of a GPU machine (docs/operations.md lists those).
GPU_PACKAGES ?= platformdirs psutil pydantic pydantic-settings pytest safetensors
GPU_PYTHON_VERSION ?= 3.12
GPU_FOLDER := $(CURDIR)/.gpu-packages
GPU_INSTALL := install --quiet --no-compile --target "$(GPU_FOLDER)" --constraint requirements.lock $(GPU_PACKAGES)
# A confined child may read the folders on LD_LIBRARY_PATH, but not those on PYTHONPATH.
GPU_PYTHON := PYTHONPATH="$(CURDIR):$(GPU_FOLDER)" LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(GPU_FOLDER)" $(PYTHON)

.PHONY: install demo test test-slow lint format lock gpu gpu-tests gpu-packages

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/python tests/torchvision_beside_cpu_torch.py
	touch $@

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Faults, fuzzing, simulations and real checkpoints. CI runs these too.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The versions in .venv. The CUDA libraries are left to torch, which pins them.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia-|cuda-|triton)' > requirements.lock

# On a GPU machine whose Python has torch. If it is offline, run `make gpu-packages` elsewhere first.
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(MAKE) gpu-tests
	$(GPU_PYTHON) -m benchmarks.speed --library --device cuda $(if $(CASES),--cases $(CASES))

# Without a GPU this runs the tests that need none, which shows whether the packages are complete.
gpu-tests:
	test -d "$(GPU_FOLDER)" || $(PYTHON) -m pip $(GPU_INSTALL)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest tests/gpu

gpu-packages: install
	rm -rf "$(GPU_FOLDER)"
	$(BIN)/pip $(GPU_INSTALL) --only-binary :all: --python-version $(GPU_PYTHON_VERSION)
