PYTHON ?= python3
export PIP_DISABLE_PIP_VERSION_CHECK = 1
# Modules are compiled on first use. Many containers set this, and each child process would do it anew.
unexport PYTHONDONTWRITEBYTECODE

# "cuda12" or "cuda13" where there is an NVIDIA driver. Newer drivers run CUDA 13 code too.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\).*/\1/p')
CUDA := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))
comma := ,

.PHONY: demo test lint format docs install-check bench gpu-check clean

# make demo ARGS="my.txt --dtype float16"
demo: .venv-demo/installed
	@.venv-demo/bin/python examples/07_language_model.py $(ARGS)

# The two workers share the cores, so a library's idle threads must sleep and not spin.
test: lint
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror cuaccum/raw_kernels/*
	.venv/bin/mypy

format: .venv/installed
	.venv/bin/ruff check --fix .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i cuaccum/raw_kernels/*

docs: .venv/installed
	.venv/bin/python -m benchmarks.kernel_counts

install-check:
	.ci/install-check $(PYTHON)

bench: .venv/installed
	.venv/bin/python -m benchmarks.cpu $(ARGS)

# make gpu-check PYTHON=/path/to/python OUT=logs. It makes no environment and installs nothing.
OUT ?= build/gpu-check
gpu-check:
	@$(PYTHON) -m benchmarks.gpu_check "$(OUT)" $(ARGS)

clean:
	rm -rf .venv .venv-demo .mypy_cache .pytest_cache .ruff_cache

# The demo has its own small environment, which needs no torch and can match any driver.
.venv-demo/installed: EXTRAS = demo$(if $(CUDA),$(comma)$(CUDA))
.venv/installed: EXTRAS = dev$(if $(filter cuda13,$(CUDA)),$(comma)cuda13)
# Only timm's optimizer is used, as a peer. Its dependencies would replace the pinned torch.
.venv/installed: AFTER = .venv/bin/python -m pip install --quiet --no-compile --no-deps timm

# The pip that comes with Python can be too old to find the cuda-toolkit that torch also accepts.
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --upgrade pip
	$*/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	$(AFTER)
	@touch $@
