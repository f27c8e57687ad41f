PYTHON ?= python3
DIST ?= dist
VENV := .venv
BIN := $(VENV)/bin
SYSTEM_PATH := $(PATH)
export PATH := $(abspath $(BIN)):$(PATH)

NATIVE := $(shell find kvpass/kernels/cpu/csrc -type f)
CPP := $(NATIVE) $(wildcard tests/emulated/*.h tests/emulated/*.cpp) benchmarks/ceilings.cpp
PYTEST := $(BIN)/pytest -q -n auto --dist loadgroup
# The kernels compile while the packages install.
AT_ONCE = $(MAKE) -s -j2
REPAIR_WHEEL = $(if $(filter Darwin,$(shell uname)),delocate-wheel,auditwheel repair)
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.(gpu|triton)' tests)
BENCHMARKS := bench bench-compile kv-quality parity models \
	$(addprefix bench-,adapters agents architectures attention batches cache checkpoint_formats checks chunks chunk_losses \
		chunk_overheads compression \
		hybrids images install kv_decode parallel quantization scoring server speculation streaming sweep training variants)

.PHONY: demo test test-slow test-generations test-clients test-emulated test-emulated-full test-trapped count-tiles test-qemu test-qemu-full test-clang build-emulated build-arm test-sanitized test-package test-oldest test-newest wheel gpu-check gpu-wheels $(BENCHMARKS) lint format install clean

# It installs only kvpass and its dependencies, and leaves Python to compile the few modules that it imports.
demo: export PIP_COMPILE := 0
demo:
	@$(AT_ONCE) $(VENV)/.kvpass $(VENV)/.dependencies
	$(BIN)/python examples/demo.py

# Idle OpenMP threads would spin on the core of another test.
test: install
	GOMP_SPINCOUNT=1000 $(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-generations: install
	$(PYTEST) -m generations tests/kernels/test_triton_launches.py

# Agent frameworks against the server. They are large, and get an environment of their own.
test-clients: install
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install -q -r tests/clients/requirements.txt
	KVPASS_CLIENTS=build/clients/bin/python $(BIN)/pytest -q tests/serve/test_protocols.py -k frameworks

# Builds the kernels into build/$(1), with the CMake arguments $(2).
define build_kernels
	cmake -S . -B build/$(1) -G Ninja -DCMAKE_BUILD_TYPE=Release -DKVPASS_WARNINGS=ON --log-level=WARNING \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) $(2)
	cmake --build build/$(1)
endef

EMULATED := KVPASS_TEST_BUILD=emulated PYTHONPATH=tests/emulated:tests
EMULATED_TESTS := $(wildcard tests/emulated/check_*.py) tests/kernels tests/test_parity.py \
	tests/weights/test_rounded.py tests/runtime/cache/test_reuse.py tests/runtime/speculation/test_same_tokens.py

# Runs the AVX-VNNI, AVX-512 and AMX kernels on any CPU with AVX2, with their instructions emulated.
# A variant that extends another gets only the tests of its own kernels.
test-emulated: install build-emulated
	$(EMULATED) $(PYTEST) -p own_kernels $(EMULATED_TESTS) $(ARGS)

# The same with every test that names such a variant or backend.
test-emulated-full: install build-emulated
	$(EMULATED) $(PYTEST) -m "not slow" -k "vnni or avx512 or amx" tests $(ARGS)

# Runs the installed AMX kernels' own machine code, on a CPU that has AVX-512 BF16 and no tiles.
TRAPPED := LD_PRELOAD=$(abspath build/emulated/libtile_traps.so)
test-trapped: install build-emulated
	$(TRAPPED) $(BIN)/kvpass doctor --backend amx
	$(TRAPPED) $(PYTEST) -m "not slow" -k amx tests $(ARGS)

count-tiles: install build-emulated
	$(EMULATED) $(BIN)/python -m count_tiles

build-emulated: $(VENV)/.build-tools
	$(call build_kernels,emulated,-DKVPASS_EMULATED=ON)

ARM_PYTHON := build/arm-python
FOR_ARM := -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE=$(abspath $(ARM_PYTHON))/python \
	-DCMAKE_CXX_FLAGS=-idirafter$(abspath $(ARM_PYTHON))/usr/include
ON_QEMU := PYTHONPATH=tests/emulated/qemu $(PYTEST) -p on_qemu -m "not triton" tests/emulated/qemu/check_dispatch.py \
	tests/kernels/test_native_ops.py tests/kernels/test_routing.py tests/kernels/test_float_mode.py

# Runs the kernels on emulated Arm and older x86 CPUs. It needs apt, qemu-user and g++-aarch64-linux-gnu.
# Of the slowest tests only some run, on neon_bf16, which has all of the other NEON variants' float code.
test-qemu: install build-arm
	$(ON_QEMU) --arm-build=arm-quick --examples=3 -k "not is_the_same_bits or (neon_bf16 and (linear or 300-4))" $(ARGS)

# The same with every test and example, on kernels that are optimised as users' are.
test-qemu-full: install $(ARM_PYTHON)/python
	$(call build_kernels,arm,$(FOR_ARM))
	$(ON_QEMU) --arm-build=arm $(ARGS)

build-arm: $(VENV)/.build-tools $(ARM_PYTHON)/python
	$(call build_kernels,arm-quick,$(FOR_ARM) -DKVPASS_QUICK_BUILD=ON)

$(ARM_PYTHON)/python:
	bash tests/emulated/qemu/fetch_arm_python.sh $(ARM_PYTHON)

test-clang: install
	$(call build_kernels,clang,-DCMAKE_CXX_COMPILER=clang++ -DCMAKE_COMPILE_WARNING_AS_ERROR=ON)
	KVPASS_TEST_BUILD=clang PYTHONPATH=tests/emulated $(PYTEST) -k "not triton" tests/kernels

# With GCC on Linux. Python itself is not built with ASan, so its runtime and C++'s have to be loaded first.
test-sanitized: install
	$(call build_kernels,sanitized,-DKVPASS_SANITIZE=ON)
	KVPASS_TEST_BUILD=sanitized PYTHONPATH=tests/emulated ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys -m "not triton" tests/kernels

# This machine's wheel and the sdist, into dist/. The wheel is built from the sdist, which tests that.
wheel: $(VENV)/.wheel-tools
	rm -rf build/wheel
	$(BIN)/python -m build --no-isolation --outdir build/wheel
	$(REPAIR_WHEEL) -w $(DIST) build/wheel/*.whl
	cp build/wheel/*.tar.gz $(DIST)

# Installs the last commit through git, the wheel, and one that was built with no compiler, and runs each.
test-package: install
	bash tests/check_package.sh

# With the oldest or the newest Python and dependencies that pyproject.toml accepts. ARGS replaces the quick set of tests.
test-oldest test-newest: $(VENV)/.uv
	bash tests/check_versions.sh $(@:test-%=%) $(ARGS)

# The GPU tests and benchmark, with no network, on the torch, transformers and Triton that $(PYTHON) has.
# It installs kvpass and wheels/ into build/gpu, and changes nothing else.
gpu-check: export PATH := $(SYSTEM_PATH)
gpu-check: export PYTHONPATH := $(abspath build/gpu):$(CURDIR)
gpu-check: export PYTHONSAFEPATH := 1
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a CUDA device.')"
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/gpu . $(wildcard wheels/*.whl)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 12 -m "gpu or triton" $(GPU_TESTS)
	$(PYTHON) -m benchmarks.gpu $(ARGS)

# Where there is a network: fetches what kvpass needs and an image with torch and transformers tends to lack.
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: -d wheels accelerate gguf optimum platformdirs

# Each runs the module of its name in benchmarks/, such as cache.py for bench-cache, but for the first three.
bench: module := speed
bench-compile: module := torch_compile
kv-quality: module := kv_quality
$(BENCHMARKS): install
	$(BIN)/python -m benchmarks.$(or $(module),$(@:bench-%=%)) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .
	@$(BIN)/clang-format -i $(CPP)

install:
	@$(AT_ONCE) $(VENV)/.kvpass $(VENV)/.tools

$(VENV)/.build-tools:
	@echo "Making $(VENV), with the build tools"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c requirements-dev.txt cmake nanobind ninja scikit-build-core
	touch $@

$(VENV)/.dependencies: requirements-dev.txt pyproject.toml | $(VENV)/.build-tools
	@echo "Installing torch, transformers and the other dependencies"
	$(BIN)/python tools/requirements.py > $@.txt
	$(BIN)/pip install -c requirements-dev.txt -r $@.txt
	touch $@

$(VENV)/.tools: requirements-dev.txt pyproject.toml | $(VENV)/.build-tools
	@echo "Installing the dependencies, and the tools for tests and linting"
	$(BIN)/python tools/requirements.py plot serve > $@.txt
	$(BIN)/pip install -q -r requirements-dev.txt -r $@.txt
	touch $@ $(VENV)/.dependencies

$(VENV)/.wheel-tools: | $(VENV)/.build-tools
	$(BIN)/pip install -q build 'auditwheel; sys_platform == "linux"' 'patchelf; sys_platform == "linux"' \
		'delocate; sys_platform == "darwin"'
	touch $@

$(VENV)/.uv: | $(VENV)/.build-tools
	$(BIN)/pip install -q uv
	touch $@

# The build folder is kept, so that only what has changed recompiles. Only -v shows the compiler's progress.
# Without make's flags, ninja uses every core.
$(VENV)/.kvpass: pyproject.toml CMakeLists.txt $(NATIVE) | $(VENV)/.build-tools
	@echo "Compiling the kernels, which takes up to a minute"
	MAKEFLAGS= $(BIN)/pip install -v --no-deps --no-build-isolation -Cbuild-dir=build/editable -Ccmake.args=--log-level=WARNING -e .
	touch $@

clean:
	rm -rf $(VENV) build dist
