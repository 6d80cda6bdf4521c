#!/usr/bin/env bash
# Installs vLLM and kvferry on a Hopper machine with no network, and tests or measures there.
#
#   scripts/gpu-vllm.sh [PYTEST_ARGUMENT...]      default: tests/vllm
#   scripts/gpu-vllm.sh serving [OPTION...]       kvferry bench serving
#   scripts/gpu-vllm.sh sparse [OPTION...]        kvferry bench topk sparse
#   scripts/gpu-vllm.sh steps [OPTION...]         kvferry bench steps
#
# The last two, and tests/vllm/test_sparse_model.py, also need what scripts/pack-sparse.sh makes.
#
# vLLM comes from offline/vllm.tar.xz, which scripts/pack-vllm.sh makes. The machine needs nvcc,
# CMake, Ninja, OpenSSL 3, and a python3 with PyTorch 2.11 or later, torchvision, Triton, pip, pytest,
# pytest-timeout, aiohttp, annotated-doc, attrs, cloudpickle, einops, httpx, Numba, NumPy,
# nvidia-ml-py, OpenCV, Pillow, prometheus-client, psutil, py-cpuinfo, PyYAML, regex, requests, rich,
# safetensors, tiktoken, tokenizers 0.23, tqdm and uvloop. LMCache needs PyTorch 2.11 itself, CuPy,
# grpcio, protobuf and sortedcontainers.
# gpu-engine.sh has further settings.
set -euo pipefail
cd "$(dirname "$0")/.."
engine=vllm
source scripts/gpu-engine.sh

warm_imports() {
  python3 -c 'import vllm.entrypoints.llm, vllm.v1.worker.gpu_worker' &
  # Until this is cached, each engine starts a process that imports vLLM again to find it out.
  for model in Llama Qwen3; do
    python3 -c "from vllm import ModelRegistry as r; r.models['${model}ForCausalLM'].inspect_model_cls()" &
  done
  wait
}

# vLLM's torch.compile passes need a later PyTorch than 2.11. These CUDA graphs do without them.
export VLLM_USE_BREAKABLE_CUDAGRAPH=1
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 # Neither is in this pack.
install_all

if [[ ${1:-} == serving ]]; then
  stage bench
  # These warm-ups need packages that the pack lacks.
  warm_ups='{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'
  exec python3 -m kvferry bench "$@" --engine-flags "--kernel-config '$warm_ups'"
fi
if [[ -f offline/sparse.tar.xz ]]; then
  if ! is_unpacked sparse; then
    rm -rf "$build/sparse"
    mkdir "$build/sparse"
    unpack sparse "$build/sparse"
    ln -sfn "$build/sparse/deep_gemm" "$site/deep_gemm"
    mark_unpacked sparse
  fi
  export VLLM_USE_DEEP_GEMM=1
fi
if [[ ${1:-} == sparse ]]; then
  stage bench
  PYTHONPATH=$build/sparse:$build/sparse/top-k-only exec python3 -m kvferry bench topk "$@"
elif [[ ${1:-} == steps ]]; then
  stage bench
  PYTHONPATH=$build/sparse exec python3 -m kvferry bench "$@"
fi
stage test
[[ $# -gt 0 ]] || set -- tests/vllm
exec python3 -m pytest "$@"
