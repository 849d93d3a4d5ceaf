PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# What the library and its tests import, besides torch and numpy.
GPU_PACKAGES ?= pillow platformdirs pydantic pytest safetensors scipy
GPU_PYTHON_VERSION ?= 3.12

.PHONY: install demo test lint format lock gpu gpu-packages

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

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

# On a GPU machine whose Python has torch and numpy. If it is offline, run `make gpu-packages` elsewhere first.
gpu:
	test -d .gpu-packages || $(PYTHON) -m pip install --quiet --target .gpu-packages --constraint requirements.lock $(GPU_PACKAGES)
	rm -rf .gpu-packages/numpy*
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	PYTHONPATH=.gpu-packages $(PYTHON) -m pytest tests/gpu
	PYTHONPATH=.gpu-packages $(PYTHON) -m benchmarks.speed --library --device cuda $(if $(CASES),--cases $(CASES))

gpu-packages: install
	$(BIN)/pip install --quiet --target .gpu-packages --constraint requirements.lock --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) $(GPU_PACKAGES)
