# With PYTHON=/path/to/python, nothing is installed: that interpreter must already have torch and
# whatever the target uses from requirements-dev.txt.
VENV ?= .venv
TORCH ?= torch==2.11.0
BUILD ?= build/dev
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
CLANG ?= clang++-22
FUZZ_SECONDS ?= 300
OLDEST_CXX ?= g++-11
GOOGLETEST ?= /usr/src/googletest

ifndef PYTHON
PYTHON := $(abspath $(VENV))/bin/python
ENVIRONMENT := $(VENV)/installed
endif

export PATH := $(dir $(shell command -v $(PYTHON) || echo $(PYTHON))):$(PATH)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
export TORCHQRNN_BUILD_DIR := $(abspath $(BUILD))
# The demo, the manual and the CPU tests compile no CUDA for a machine without a GPU, unless that is built already.
ifeq ($(filter-out demo docs test test-slow,$(or $(MAKECMDGOALS),build)),)
TORCHQRNN_CUDA ?= $(shell { nvidia-smi -L || grep '"cuda": "[0-9]' torchqrnn_cpp/_build.json; } \
    > /dev/null 2>&1 && echo AUTO || echo OFF)
endif
TORCHQRNN_CUDA ?= AUTO
export TORCHQRNN_CUDA := $(TORCHQRNN_CUDA)

CONFIGURE = cmake -S . -G Ninja -DPython_EXECUTABLE="$$(command -v $(PYTHON))" -UTORCHQRNN_TORCH_ROOT
PYTEST = env OMP_NUM_THREADS=1 $(PYTHON) -m pytest \
    $$($(PYTHON) -c 'import xdist; print("-n", min($(JOBS), 8))' 2> /dev/null)
# Runs a command with two devices: the real ones, or one card shown as two.
TWO_GPUS = $$(test $$($(PYTHON) -c 'import torch; print(torch.cuda.device_count())') -ge 2 || echo tests/two_gpus/run)

.PHONY: build examples test-programs demo test test-slow test-gpu test-sanitize test-gpu-sanitize
.PHONY: test-install test-oldest test-aarch64 fuzz bench bench-accuracy docs lint format clean
.NOTPARALLEL:

build: $(ENVIRONMENT)
	$(CONFIGURE) -B $(BUILD) -DTORCHQRNN_PYTHON=ON -DTORCHQRNN_CUDA=$(TORCHQRNN_CUDA) \
	    -DTORCHQRNN_EXAMPLES=ON --log-level=NOTICE
	cmake --build $(BUILD) --target _C --parallel $(JOBS)
	cmake --install $(BUILD) --prefix torchqrnn_cpp > /dev/null

$(VENV)/installed: requirements-dev.txt
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install '$(TORCH)' -r requirements-dev.txt
	echo $(CURDIR) > "$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torchqrnn_cpp.pth"
	touch $@

examples: build
	cmake --build $(BUILD) --target char_lm run_package stream_scripted --parallel $(JOBS)

test-programs: build
	cmake $(BUILD) -DTORCHQRNN_TESTS=ON --log-level=NOTICE
	cmake --build $(BUILD) --parallel $(JOBS)

demo: build
	$(PYTHON) examples/python/demo.py

test: test-programs
	$(BUILD)/bin/torchqrnn_tests --gtest_brief=1 --gtest_filter='-cuda/*:two_gpus/*'
	$(PYTEST) -m 'not cuda and not two_gpus and not install and not slow'

test-slow: test-programs
	$(PYTEST) -m 'not cuda and not two_gpus and not install and slow'

test-gpu: export TORCHQRNN_NO_SKIPS = 1
test-gpu: test-programs
	$(BUILD)/bin/torchqrnn_tests --gtest_brief=1 --gtest_filter='cuda/*'
	$(PYTEST) -m cuda
	$(TWO_GPUS) $(BUILD)/bin/torchqrnn_tests --gtest_brief=1 --gtest_filter='two_gpus/*'
	$(TWO_GPUS) $(PYTEST) -m two_gpus

# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitize: $(ENVIRONMENT)
	$(CONFIGURE) -B $(BUILD)-sanitize -DTORCHQRNN_SANITIZE=ON -DTORCHQRNN_TESTS=ON -DTORCHQRNN_CUDA=OFF \
	    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-g1
	cmake --build $(BUILD)-sanitize --target torchqrnn_tests --parallel $(JOBS)
	$(BUILD)-sanitize/bin/torchqrnn_tests --gtest_brief=1 --gtest_filter='-cuda/*:two_gpus/*'

# The kernels under compute-sanitizer. Torch's allocator would hide an overrun in its own pool.
# racecheck crashes or stalls in cuBLAS's tensor-core kernels, so it leaves out the tests with those.
test-gpu-sanitize: export TORCHQRNN_NO_SKIPS = 1
test-gpu-sanitize: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1
test-gpu-sanitize: test-programs
	$(call SANITIZE,memcheck,cuda/*)
	$(call SANITIZE,racecheck,cuda/*-*WithProducts*)

SANITIZE = compute-sanitizer --tool $(1) --error-exitcode 1 --kernel-name kns=torchqrnn \
    $(BUILD)/bin/torchqrnn_tests --gtest_brief=1 --gtest_filter='$(2)'

# The checkpoint reader under libFuzzer and the sanitizers. An input may take 5 s and 2 GB.
fuzz: TORCH_ROOT = $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')
fuzz: $(ENVIRONMENT)
	$(PYTHON) tests/python/fuzz_seeds.py $(BUILD)-fuzz/inputs
	$(CLANG) -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	    -Icsrc -Icsrc/include -isystem $(TORCH_ROOT)/include -isystem $(TORCH_ROOT)/include/torch/csrc/api/include \
	    tests/cpp/fuzz_checkpoint.cpp csrc/io/pickle.cpp csrc/io/state_dict_reader.cpp csrc/io/tensor_archive.cpp \
	    -L$(TORCH_ROOT)/lib -Wl,-rpath,$(TORCH_ROOT)/lib -ltorch_cpu -lc10 -o $(BUILD)-fuzz/fuzz_checkpoint
	cd $(BUILD)-fuzz && ./fuzz_checkpoint inputs -max_total_time=$(FUZZ_SECONDS) -timeout=5 -rss_limit_mb=2048

# Installs from a wheel, the sdist and git into fresh environments. Needs the network.
test-install: build
	$(PYTHON) -m pytest -m install

# Compiles with the oldest CMake, compiler and CUDA toolkit that we accept, for the oldest card and
# for Hopper. It runs nothing, so torch may be for another CUDA.
test-oldest: TOOLS = $(abspath $(BUILD))-oldest/tools
test-oldest: $(ENVIRONMENT)
	test -x $(TOOLS)/bin/nvcc || micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge \
	    cmake=3.25.1 cuda-version=12.6 cuda-nvcc-impl cuda-cudart-dev libcublas-dev libcusparse-dev libcusolver-dev
	$(TOOLS)/bin/$(CONFIGURE) -B $(BUILD)-oldest -DTORCHQRNN_PYTHON=ON -DTORCHQRNN_CUDA=ON -DTORCHQRNN_TORCH_CUDART= \
	    -DCMAKE_CXX_COMPILER=$(OLDEST_CXX) -DCMAKE_CUDA_HOST_COMPILER=$(OLDEST_CXX) \
	    -DCMAKE_CUDA_COMPILER=$(TOOLS)/bin/nvcc '-DCMAKE_CUDA_ARCHITECTURES=70-real;90-real'
	$(TOOLS)/bin/cmake --build $(BUILD)-oldest --parallel $(JOBS)

# Cross-compiles the C++ tests against torch's aarch64 wheel, and runs them under qemu. The wheel's
# CUDA half would need gigabytes more, so it is cut off. The count is of NEON's multiply-adds.
test-aarch64: WHEELS = $(abspath $(BUILD))-aarch64/wheels
test-aarch64: $(ENVIRONMENT)
	test -L $(WHEELS)/torch/lib/libtorch.so || { \
	    $(PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --target $(WHEELS) \
	        $(foreach glibc,17 25 28,--platform manylinux_2_$(glibc)_aarch64) \
	        '$(TORCH)' 'nvidia-cuda-runtime==13.*' 'nvidia-cuda-cupti==13.*' && \
	    rm $(WHEELS)/torch/lib/libtorch_cuda.so && ln -sf libtorch_cpu.so $(WHEELS)/torch/lib/libtorch.so; }
	cmake -S . -G Ninja -B $(BUILD)-aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
	    -DTORCHQRNN_TORCH_ROOT=$(WHEELS)/torch -DTORCHQRNN_CUDA=OFF -DTORCHQRNN_TESTS=ON \
	    -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$(GOOGLETEST)
	cmake --build $(BUILD)-aarch64 --target torchqrnn_tests --parallel $(JOBS)
	aarch64-linux-gnu-objdump -d $(BUILD)-aarch64/csrc/CMakeFiles/cpu_DEFAULT.dir/kernels/cpu/scan.cpp.o | \
	    grep --count 'fmla.*\.4s'
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu $(BUILD)-aarch64/bin/torchqrnn_tests \
	    --gtest_brief=1 --gtest_filter='-cuda/*:two_gpus/*'

bench: build
	$(PYTHON) benchmarks/bench.py

# DATA=folder adds the tasks on real data.
bench-accuracy: build
	$(PYTHON) benchmarks/accuracy.py $(DATA)

docs: build
	$(PYTHON) -m sphinx --fail-on-warning --fresh-env --quiet --conf-dir docs . build/docs
	@echo Open build/docs/README.html

CXX_SOURCES = $(shell find csrc examples tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: test-programs
	$(CLANG_FORMAT) --dry-run --Werror $(CXX_SOURCES)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) .ci/clang_tidy.py $(CLANG_TIDY) $(BUILD)

format: $(ENVIRONMENT)
	$(CLANG_FORMAT) -i $(CXX_SOURCES)
	$(PYTHON) -m ruff format

clean:
	rm -rf build torchqrnn_cpp/*.so torchqrnn_cpp/_build.json torchqrnn_cpp/include torchqrnn_cpp/lib
