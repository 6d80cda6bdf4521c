# `make demo` and `make test` set up all that they need in .venv.
PYTHON ?= python3
# Whether warnings are errors. They are in CI, but a newer compiler must not stop a user.
STRICT ?= OFF
# Whether a folder is compiled as one file: faster from scratch, slower after an edit.
UNITY ?= ON
# The GPU back end is built for the supported GPUs that are here, and left out if there is none. To
# build it anyway, name architectures as CMake does: CUDAARCHS="80-real;90-real".
ARCHS := $(or $(CUDAARCHS),$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
  awk '$$1 + 0 >= 8 { print $$1 * 10 "-real" }' | sort -u | paste -sd ';'))
# With ON, a missing nvcc is an error.
KVFERRY_CUDA ?= AUTO
LOCAL_CUDA := $(if $(ARCHS)$(filter ON,$(KVFERRY_CUDA)),$(KVFERRY_CUDA),OFF)

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE := CMakeLists.txt python/CMakeLists.txt $(shell find cmake include src bench/baselines python/bindings -type f)
# All builds share these, so that ccache compiles the library once.
COMMON := CMAKE_UNITY_BUILD=$(UNITY) CMAKE_COMPILE_WARNING_AS_ERROR=$(STRICT)
SETTINGS := $(COMMON) KVFERRY_CUDA=$(LOCAL_CUDA) $(if $(ARCHS),'CMAKE_CUDA_ARCHITECTURES=$(ARCHS)')
PACKAGE := --no-build-isolation --no-deps
REPORTS := $(CURDIR)/build/reports
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

.PHONY: demo bench wheel test test-cpp test-python test-vllm test-sglang test-rdma sanitize simulate fuzz
.PHONY: lint lint-cpp lint-python format clean FORCE

demo: .venv/kvferry.stamp
	$(BIN)/kvferry demo

bench: .venv/kvferry.stamp
	$(BIN)/kvferry bench

# For other machines: auditwheel puts OpenSSL's libcrypto in it, and tags it as manylinux. CMake reads
# CUDAARCHS only while it has no cache.
wheel: .venv/build.stamp .venv/wheel.stamp
	rm -f dist/*.whl build/wheel/*.whl build/wheel/CMakeCache.txt
	$(BIN)/python -m pip wheel --quiet $(PACKAGE) -Cbuild-dir=build/wheel \
	  $(addprefix -Ccmake.define.,$(COMMON) KVFERRY_CUDA=$(KVFERRY_CUDA)) --wheel-dir build/wheel .
	auditwheel repair --wheel-dir dist build/wheel/*.whl

test: test-cpp test-python

test-cpp: build/dev/build.ninja
	cmake --build build/dev
	ctest --test-dir build/dev -j 2 --output-on-failure --timeout 300 --output-junit $(REPORTS)/cpp.xml

test-python: .venv/kvferry.stamp .venv/test.stamp
	$(BIN)/python -m pytest --junitxml $(REPORTS)/python.xml

# Real engines, on the CPU.
VLLM := build/vllm
test-vllm: $(VLLM)/installed
	env -u PYTHONDONTWRITEBYTECODE VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 \
	  VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 \
	  $(VLLM)/bin/python -m pytest tests/vllm --junitxml $(REPORTS)/vllm.xml $(PYTEST_FLAGS)

$(VLLM)/installed: $(VLLM)/ready wheel
	$(VLLM)/bin/python -m pip install --quiet --no-warn-conflicts "$$(echo dist/*.whl)[cluster]" promql-parser
	$(VLLM)/bin/python -m pip install --quiet --no-deps --force-reinstall dist/*.whl
	@touch $@

$(VLLM)/ready: scripts/vllm-env.sh
	PYTHON=$(PYTHON) scripts/vllm-env.sh $(VLLM)
	@touch $@

# Some of these tests run vLLM beside SGLang.
SGLANG := build/sglang
test-sglang: $(SGLANG)/ready $(VLLM)/installed
	$(SGLANG)/bin/python -m pip install --quiet --no-warn-conflicts dist/*.whl
	$(SGLANG)/bin/python -m pip install --quiet --no-deps --force-reinstall dist/*.whl
	env -u PYTHONDONTWRITEBYTECODE CUDA_VISIBLE_DEVICES= \
	  $(SGLANG)/bin/python -m pytest tests/sglang --junitxml $(REPORTS)/sglang.xml $(PYTEST_FLAGS)

$(SGLANG)/ready: scripts/sglang-env.sh tests/sglang/missing_kernels.py
	PYTHON=$(PYTHON) scripts/sglang-env.sh $(SGLANG)
	@touch $@

# Real verbs, in an emulated guest. The guest cannot write bytecode, and compiles Python slowly.
RDMA := build/rdma
test-rdma: $(RDMA)/ready .venv/kvferry.stamp .venv/test.stamp
	python -m compileall -q python/kvferry tests/python
	scripts/rdma-guest.sh $(RDMA) env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest tests/rdma \
	  -p pytest_timeout -p no:cacheprovider --junitxml $(REPORTS)/rdma.xml $(PYTEST_FLAGS)

$(RDMA)/ready: scripts/rdma-env.sh scripts/rdma-init.sh
	scripts/rdma-env.sh $(RDMA)
	@touch $@

# Without CUDA, so that this also proves the build that has no nvcc.
SANITIZED := cmake -S . -G Ninja -DKVFERRY_DEVELOP=ON -DKVFERRY_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug \
  -DCMAKE_CXX_FLAGS_DEBUG="-Og -g1 -D_GLIBCXX_ASSERTIONS" -DCMAKE_UNITY_BUILD=ON

# UCX's hooks in the C library would crash ThreadSanitizer when a thread ends.
sanitize: .venv/build.stamp
	$(SANITIZED) -B build/asan -DKVFERRY_SANITIZE=address,undefined
	cmake --build build/asan
	ctest --test-dir build/asan -j 2 --output-on-failure --timeout 300 --output-junit $(REPORTS)/asan.xml
	$(SANITIZED) -B build/tsan -DKVFERRY_SANITIZE=thread
	cmake --build build/tsan --target kvferry_emulated_tests kvferry_threaded_tests
	printf '%s\n' threaded emulated | UCX_MEM_MMAP_HOOK_MODE=none xargs -P 2 -I{} \
	  env build/tsan/tests/kvferry_{}_tests --gtest_brief=1 --gtest_output=xml:$(REPORTS)/tsan-{}.xml

SCHEDULES ?= 1000000
simulate: build/dev/build.ninja
	cmake --build build/dev --target simulator
	build/dev/tests/transfer/protocol/simulator/simulator $(SCHEDULES)

CLANG ?= clang++-19
FUZZ_SECONDS ?= 30
fuzz: .venv/build.stamp
	$(SANITIZED) -B build/fuzz -DCMAKE_CXX_COMPILER=$(CLANG) -DKVFERRY_SANITIZE=fuzzer-no-link,address
	cmake --build build/fuzz --target fuzzer
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/fuzzer -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_funcs=0 -print_final_stats=1 corpus

lint: lint-cpp lint-python

lint-cpp: .venv/build.stamp .venv/lint.stamp
	scripts/lint-cpp.sh

# mypy reads the extensions' generated stubs, and the real vLLM and PyTorch.
lint-python: .venv/kvferry.stamp .venv/lint.stamp $(VLLM)/ready
	ruff format --check
	ruff check
	lint-imports --no-cache
	for name in _core _baselines; do \
	  python -m nanobind.stubgen --quiet --include-private -m kvferry.$$name -o python/kvferry/$$name.pyi || exit; \
	done
	mypy --python-executable $(VLLM)/bin/python

format: .venv/lint.stamp
	git ls-files -z '*.cpp' '*.h' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format -i
	ruff format

clean:
	rm -rf .venv build dist

# The tests' group has NIXL, which CMake looks for.
build/dev/build.ninja: .venv/build.stamp .venv/test.stamp .venv/settings
	cmake -S . -B build/dev -G Ninja -DKVFERRY_DEVELOP=ON $(addprefix -D,$(SETTINGS))

.venv/kvferry.stamp: .venv/build.stamp .venv/run.stamp .venv/settings $(NATIVE)
	@echo "Building kvferry with KVFERRY_CUDA=$(LOCAL_CUDA); the first time takes a few minutes."
	$(PIP) $(PACKAGE) -Cbuild-dir=build/python $(addprefix -Ccmake.define.,$(SETTINGS)) --editable .
	@touch $@

# Rewritten only when the settings change, so that what depends on it is then built again.
.venv/settings: FORCE | .venv/ready
	@echo $(SETTINGS) | cmp -s - $@ || echo $(SETTINGS) >$@

# One for each dependency group in pyproject.toml.
.venv/%.stamp: pyproject.toml | .venv/ready
	$(PIP) --group $*
	@touch $@

.venv/ready:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	@touch $@
