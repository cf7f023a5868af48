# Every target makes the environment that it needs. PYTHON=python3.13 VENV=.venv313 makes another.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILERS := TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu LD_LIBRARY_PATH=$(abspath $(VENV)-compilers/driver) \
	XLA_FLAGS=--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS \
	$(VENV)-compilers/bin/python

.PHONY: demo test test-slow test-long test-transformers test-keras test-compilers lint bench bench-compilers docs

demo: $(VENV)/core.installed
	$(BIN)/autopar demo

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# These kill and restart many training runs, and train a published model, for longer than CI has.
# Run them after a change to autopar/training or models.
test-long: $(VENV)/dev.installed
	$(BIN)/python -m pytest -n 2 -m long $(ARGS)

# The comparisons with transformers and PEFT. They need torch, so they get their own environment.
test-transformers: $(VENV)-torch/installed
	$(VENV)-torch/bin/python -m pytest -n 2 -m transformers tests/models tests/training $(ARGS)

# keras-hub's models, in that same environment.
test-keras: $(VENV)-torch/keras.installed
	$(VENV)-torch/bin/python -m pytest -n 2 -m keras tests/libraries tests/training/test_examples.py $(ARGS)

# The TPU and GPU compilers take 4 GB, and need no device. They get an environment of their own,
# since JAX would look for those devices in every other one.
test-compilers: $(VENV)-compilers/installed
	$(COMPILERS) -m pytest -n 2 -rs -m compilers tests/compilers $(ARGS)

bench-compilers: $(VENV)-compilers/installed
	$(COMPILERS) -m benchmarks $(or $(ARGS),gpus)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p autopar

bench: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/core.installed
	$(BIN)/autopar rules --markdown > $(VENV)/ops_table.md
	mv $(VENV)/ops_table.md docs/ops_table.md

$(VENV)/core.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("autopar needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# Byte-compiling torch and transformers would take longer than the tests.
$(VENV)-torch/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable '.[train,video]' torch==2.13.0 transformers peft pytest pytest-xdist
	touch $@

# keras-hub requires TensorFlow, which its models do not use, and 0.32 fails to import on Keras 3.16.
$(VENV)-torch/keras.installed: $(VENV)-torch/installed
	$(VENV)-torch/bin/python -m pip install --quiet --disable-pip-version-check --no-compile 'keras<3.16' regex
	$(VENV)-torch/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps keras-hub==0.32.0
	touch $@

$(VENV)/dev.installed: $(VENV)/core.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

# JAX 0.12.2 has no Triton for our Pallas kernel. cuDNN compiles with no GPU given the flag above,
# a stand-in for the driver, and a version that accepts XLA's description of the device: 9.29 does not.
# libtpu exists only for Linux on x86-64, and not every package index carries it.
$(VENV)-compilers/installed: pyproject.toml tests/compilers/libcuda.c
	$(PYTHON) -m venv $(VENV)-compilers
	mkdir -p $(VENV)-compilers/driver
	$(CC) -shared -fPIC -o $(VENV)-compilers/driver/libcuda.so.1 tests/compilers/libcuda.c
	$(COMPILERS) -m pip install --quiet --disable-pip-version-check --editable '.[cuda]' 'jax<0.12.2' \
		nvidia-cudnn-cu12==9.22.0.52 pytest pytest-xdist
	$(COMPILERS) -m pip install --quiet --disable-pip-version-check "jax[tpu]==$$($(COMPILERS) -c 'import jax; print(jax.__version__)')" \
		|| echo "The TPU compiler could not be installed. Everything that needs it will be skipped."
	touch $@
