PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
# In the default editable mode, a script beside the clone would import the clone's folder as dalideg.
INSTALL := $(BIN)/pip install --config-settings editable_mode=compat -e

# The CUDA major version of the installed torch; empty for a CPU build.
TORCH_CUDA = $(BIN)/python -c 'import torch; print((torch.version.cuda or "").partition(".")[0])'

.PHONY: install demo test test-cluster lint bench gpu-check image-check

install: .venv/.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) . $$($(BIN)/python docker/torch_for_driver.py)
	if nvidia-smi -L >/dev/null 2>&1; then $(INSTALL) ".[cuda$$($(TORCH_CUDA))]"; fi
	touch $@

# The tests compile the GPU kernels, so they need CuPy even where there is no GPU.
# imagecorruptions brings the OpenCV that needs libGL. The headless one has the same files, so it goes last.
.venv/.installed-dev: .venv/.installed
	cuda=$$($(TORCH_CUDA)); \
	if [ -n "$$cuda" ]; then $(INSTALL) ".[dev,cuda$$cuda]"; \
	else $(INSTALL) ".[dev,cuda13]" cuda-bindings "cuda-toolkit[cudart,nvrtc]==13.*"; fi
	$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: .venv/.installed
	$(BIN)/dalideg demo

# Idle threads would spin on the core that the other worker needs.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# Starts Ray, an S3 server (rclone) and an MLflow server on loopback.
test-cluster: .venv/.installed-dev
	$(INSTALL) ".[test-cluster]"
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest tests/cluster/check_*.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/dalideg bench

# Both take DATA=a/directory/of/photos, and further flags as ARGS.
gpu-check: .venv/.installed-dev
	$(BIN)/python tests/gpu_check.py $(if $(DATA),--data "$(DATA)") $(ARGS)

image-check: .venv/.installed
	$(BIN)/python tests/image_check.py $(if $(DATA),--data "$(DATA)") $(ARGS)
