# Every target sets up what it needs from Python, make and a C++ compiler.
# With VENV= (empty) nothing is installed, and the tools on PATH are used as they are.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
# Each worker holds its own copy of PyTorch, and on a GPU its own context.
WORKERS ?= $(shell echo $$(( $(JOBS) < 8 ? $(JOBS) : 8 )))
MARKED ?= not long
SEEDS ?= 0:1000
# The samples take minutes unoptimised, most of it in the tests' own interpreter.
ASAN_TESTS ?= -Each/*:Samples/*:CudaSamples.*
ASCEND_PYTHON ?= python3.11
# From 3.12 on, its wheel serves every later Python too.
WHEEL_PYTHON ?= $(PYTHON)
# For test-install: the first builds the wheel and gets the oldest PyTorch, the others the newest.
PYTHONS ?= python3.12 python3.13
# What leans most on PyTorch's private names, and is quick. `NEWEST_TESTS=tests` runs them all.
NEWEST_TESTS ?= $(patsubst %,tests/test_%.py,custom_functions default gradient_routes \
	inductor_options modes python_state recomputation repairs scalars shortcut trace_cache)
# Packages are installed without bytecode, which every process would otherwise make again.
unexport PYTHONDONTWRITEBYTECODE

ifneq ($(VENV),)
BIN := $(abspath $(VENV))/bin/
PY := $(BIN)python
BUILD_TOOLS := $(VENV)/.build-tools
INSTALLED := $(VENV)/.installed
LONG_RUNS := $(VENV)/.long-runs
export PATH := $(BIN):$(PATH)
else
PY := $(shell command -v $(PYTHON))
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
endif

CXX_FILES = $(shell find src tests examples python -name '*.cpp' -o -name '*.cc' -o -name '*.h' -o -name '*.hpp')
# The build joins the sources into a few translation units.
TIDY_FILES = $(shell sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/compile_commands.json \
	| grep -v -e /site-packages/ -e /_deps/)
IN_SHARDS = seq 0 $$(( $(WORKERS) - 1 )) | xargs -P $(WORKERS) -I {} \
	env GTEST_SHARD_INDEX={} GTEST_TOTAL_SHARDS=$(WORKERS)

.PHONY: build build-tools build-asan demo test test-gpu test-long test-operators test-asan \
	test-architectures test-sanitize test-ascend test-install test-newest install-newest \
	lint format wheel clean

build: build/build.ninja
	$(BIN)cmake --build build --parallel $(JOBS)

demo: build/build.ninja
	$(BIN)cmake --build build --parallel $(JOBS) --target _core
	$(PY) examples/demo.py

# Workers share the cores, so a thread that spins while it waits takes another's time.
test test-long test-operators test-architectures test-newest: export OMP_WAIT_POLICY = PASSIVE

test: build
	$(IN_SHARDS) build/ferrite_tests --gtest_brief=1
	$(PY) -m pytest -n $(WORKERS) --dist worksteal -m '$(MARKED)' $(PYTEST_FLAGS)

test-gpu: PYTEST_FLAGS += --require-cuda
test-gpu: MARKED =
test-gpu: $(LONG_RUNS) test

test-long: build $(LONG_RUNS) test-asan
	$(IN_SHARDS) FERRITE_TEST_EVERY_TILING=1 build/ferrite_tests --gtest_brief=1 \
		--gtest_filter='*OnTheEmulator*:*OnAGpu*'
	$(PY) -m pytest -n $(WORKERS) -m long
	$(PY) tests/random_programs.py --seeds $(SEEDS) --processes $(WORKERS)

test-operators: build
	$(PY) tests/operator_samples.py --processes $(WORKERS) $(SAMPLE_FLAGS)

test-architectures: build $(LONG_RUNS)
	$(PY) tests/architecture_run.py --processes $(WORKERS) $(ARCHITECTURE_FLAGS)

build-asan: $(BUILD_TOOLS)
	$(BIN)cmake -S . -B build/asan -G Ninja -DFERRITE_TESTS=ON -DFERRITE_PYTHON=OFF \
		-DFERRITE_SANITIZE=ON
	$(BIN)cmake --build build/asan --parallel $(JOBS)

test-asan: build-asan
	$(IN_SHARDS) build/asan/ferrite_tests --gtest_brief=1 --gtest_filter='$(ASAN_TESTS)'

test-sanitize: build
	tests/sanitize.sh build/ferrite_tests $(WORKERS)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=fused \
		$(PY) -m pytest tests/test_hopper_matmul.py --require-cuda -k cuda
# Racecheck crashes if it is told to skip kernels, and it finds hazards in cuBLAS's.
	compute-sanitizer --tool racecheck --print-limit 0 --log-file build/races.txt \
		$(PY) -m pytest tests/test_hopper_matmul.py --require-cuda -k cuda
	! grep fused build/races.txt

# Ascend's Triton replaces the usual one, so it has an environment of its own.
test-ascend: build
	$(ASCEND_PYTHON) -m venv build/ascend
	build/ascend/bin/pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 \
		numpy pybind11 setuptools
	build/ascend/bin/pip install --quiet --no-deps --no-compile --upgrade \
		--target build/ascend/headers torch==2.13.0 torch-npu==2.13.0
	build/ascend/bin/python tests/ascend_launcher.py build/ascend/headers
	$(PY) tests/triton_offline.py Ascend910B1 Ascend910B4 Ascend950PR_9579 \
		--python build/ascend/bin/python

# The extension does not link to PyTorch, so the one build serves.
test-newest: build install-newest
	PYTHONPATH=$(CURDIR)/python build/newest/bin/python -m pytest -n $(WORKERS) --dist worksteal \
		-m '$(MARKED)' $(NEWEST_TESTS)

install-newest: build/newest/.installed

test-install: WHEEL_PYTHON = $(firstword $(PYTHONS))
test-install: $(BUILD_TOOLS) wheel
	tests/check_install.sh dist/*.whl "git+file://$(CURDIR)" $(PYTHONS)

lint: build
	$(BIN)clang-format --dry-run --Werror $(CXX_FILES)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(BIN)cmake --build build --target odr
	printf '%s\n' $(TIDY_FILES) | xargs -P $(JOBS) -n 1 $(BIN)clang-tidy -p build --quiet \
		--config-file .clang-tidy

format: $(INSTALLED)
	$(BIN)clang-format -i $(CXX_FILES)
	$(PY) -m ruff check --select I --fix
	$(PY) -m ruff format

# auditwheel gives it the oldest manylinux tag that this machine's libraries allow.
wheel: export PATH := $(CURDIR)/build/wheel/bin:$(PATH)
wheel:
	rm -rf dist build/wheel
	$(WHEEL_PYTHON) -m venv build/wheel
	build/wheel/bin/pip install --quiet --requirement requirements-wheel.txt
	build/wheel/bin/python -m build --outdir build/wheel/dist
	build/wheel/bin/auditwheel repair --wheel-dir dist build/wheel/dist/*.whl
	find dist -name '*-abi3-*.whl' -exec build/wheel/bin/abi3audit --strict --summary {} +
	mv build/wheel/dist/*.tar.gz dist

clean:
	rm -rf build dist python/ferrite/_core*.so

build/build.ninja: $(INSTALLED)
	$(BIN)cmake -S . -B build -G Ninja -DFERRITE_TESTS=ON -DFERRITE_ODR=ON -DPython_EXECUTABLE=$(PY)
	touch $@

build-tools: $(BUILD_TOOLS)

$(VENV)/.build-tools: requirements-dev.txt
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --constraint requirements-dev.txt cmake ninja uv
	touch $@

build/newest/.installed: requirements-newest.txt $(BUILD_TOOLS)
	$(BIN)uv venv --quiet --clear --python $(PY) build/newest
	$(BIN)uv pip install --quiet --python build/newest --requirement requirements-newest.txt
	touch $@

# The editable install holds only the path and the entry point: `build` makes the extension.
$(VENV)/.installed: $(BUILD_TOOLS) requirements-dev.txt pyproject.toml
	$(BIN)uv pip install --quiet --python $(PY) --requirement requirements-dev.txt
	$(PY) -m pip install --quiet --no-build-isolation --no-deps --editable . \
		--config-settings wheel.cmake=false --config-settings wheel.py-api=py3 \
		--config-settings editable.mode=inplace
	touch $@

$(VENV)/.long-runs: $(INSTALLED) requirements-long.txt
	$(PY) -m pip install --quiet --no-compile --constraint requirements-dev.txt \
		--requirement requirements-long.txt
	touch $@
