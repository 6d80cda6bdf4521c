#!/usr/bin/env bash
# Builds, tests, runs compute-sanitizer and benchmarks on a GPU machine with no network.
#
#   scripts/gpu.sh [STEP...]      steps: build test sanitize bench (default: all, in that order)
#
# The machine needs nvcc, CMake, Ninja, and a python3 with nanobind, NumPy, prometheus-client, rich, pytest,
# pytest-timeout, Hypothesis, matplotlib, PyTorch and transformers. GoogleTest, libucx-cu13 and the optional NIXL
# come from offline/ if scripts/pack-offline.sh has filled it, and otherwise from the machine.
# Some tests skip without xxhash, Mooncake or transformers 5.27.
# The benchmarks use offline/cache.bf16, if sample_cache.py made it.
# Results go to $RESULTS (default: build/gpu/results).
# $CUDAARCHS names the architectures to build for (default: the machine's GPU).
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/gpu-common.sh

build=$PWD/build/gpu
results=${RESULTS:-$build/results}
export PYTHONPATH=$build/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
mkdir -p "$results" "$build/site"

step_build() {
  local googletest=
  if [ -f offline/site.tar.xz ]; then
    unpack site "$build/site"
    offline_openssl "$build/site"
    googletest=$build/site/googletest
  fi
  cmake -S . -B "$build" -G Ninja -DKVFERRY_CUDA=ON -DKVFERRY_DEVELOP=ON -DKVFERRY_PYTHON=ON \
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" -DPython_EXECUTABLE="$(command -v python3)" \
    -DFETCHCONTENT_SOURCE_DIR_GTEST="$googletest" --log-level=WARNING
  cmake --build "$build" -- --quiet
  rm -rf "$build/site/kvferry"
  cp -r python/kvferry "$build/site/"
  cp "$build"/python/_*.so "$build/site/kvferry/"
  require_gpu
}

step_test() {
  "$build/tests/kvferry_tests" --gtest_brief=1
  "$build/tests/kvferry_driver_tests" --gtest_brief=1
  "$build/examples/transfer"
  HF_HUB_OFFLINE=1 python3 -m pytest -q
}

step_sanitize() {
  # kvferry tries some calls that may fail, so API errors are no findings.
  local run=(--error-exitcode 1 --report-api-errors no "$build/tests/kvferry_tests" --gtest_brief=1)
  compute-sanitizer --tool memcheck "${run[@]}" --gtest_filter='*Gpu*'
  # racecheck loses track of launches that several threads make at once, and is slow on top-k.
  compute-sanitizer --tool racecheck "${run[@]}" --gtest_filter='*Gpu*:-*Threads*:*Topk*'
  compute-sanitizer --tool racecheck "${run[@]}" --gtest_filter='*EachWayThroughAKernel*Gpu*'
}

step_bench() {
  python3 -m kvferry demo
  local options=(--json "$results/bench.json" --plot "$results/bench.png")
  [ ! -f offline/cache.bf16 ] || options+=(--cache-sample offline/cache.bf16)
  python3 -m kvferry bench "${options[@]}"
}

[ $# -gt 0 ] || set -- build test sanitize bench
for step; do
  declare -F "step_$step" >/dev/null || { echo "there is no step '$step'" >&2; exit 2; }
done
for step; do
  echo "== $step (at $SECONDS s)"
  "step_$step" 2>&1 | tee "$results/$step.log"
done
