#!/usr/bin/env bash
# Installs vLLM and kvferry on a Hopper machine with no network, and tests or measures there.
#
#   scripts/gpu-vllm.sh [PYTEST_ARGUMENT...]      default: tests/vllm
#   scripts/gpu-vllm.sh serving [OPTION...]       kvferry bench serving
#
# vLLM comes from offline/vllm.tar.xz, which scripts/pack-vllm.sh makes. The machine needs nvcc,
# CMake, Ninja, OpenSSL 3, and a python3 with PyTorch 2.11 or later, torchvision, Triton, pip, pytest,
# pytest-timeout, aiohttp, annotated-doc, attrs, cloudpickle, einops, httpx, Numba, NumPy,
# nvidia-ml-py, OpenCV, Pillow, prometheus-client, psutil, py-cpuinfo, PyYAML, regex, requests, rich,
# safetensors, tiktoken, tokenizers 0.23, tqdm and uvloop. LMCache needs PyTorch 2.11 itself, CuPy,
# grpcio, protobuf and sortedcontainers.
#
# All goes into a virtual environment in build/gpu-vllm, and a second run redoes only what changed.
# $KVFERRY_SOURCE names another tree to install kvferry from, such as an earlier release's.
# $CUDAARCHS names the architectures to build for (default: the machine's GPU).
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/gpu-common.sh

if [[ ! -f offline/vllm.tar.xz ]]; then
  echo "there is no offline/vllm.tar.xz; scripts/pack-vllm.sh makes it" >&2
  exit 2
fi
build=$PWD/build/gpu-vllm
venv=$build/venv
site=$venv/lib/$(python3 -c 'import sys; print("python%d.%d" % sys.version_info[:2])')/site-packages
stage() { echo "== $1 (at $SECONDS s)"; }

make_environment() {
  rm -rf "$build"
  python3 -m venv --without-pip "$venv"
  unpack vllm "$site"
  # The machine's packages come after the pack's. --system-site-packages would miss them if python3
  # is itself in a virtual environment.
  python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' >"$site/machine.pth"
}

# Copying a tree to this machine may give its files any times, on which Ninja relies. So the build
# reads a mirror, in which a file is written only when its content changes. Prints those files.
mirror_sources() {
  python3 - "${KVFERRY_SOURCE:-.}" "$build/source" <<'PYTHON'
import sys
from pathlib import Path

def read(root):
    parts = "CMakeLists.txt LICENSE README.md pyproject.toml bench cmake include python src".split()
    paths = (path for part in parts for path in (root / part, *(root / part).rglob("*")))
    files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root): path.read_bytes() for path in files}

tree, mirror = map(Path, sys.argv[1:])
new, old = read(tree), read(mirror)
for name in old.keys() - new.keys():
    (mirror / name).unlink()
    print(name)
for name, content in new.items() - old.items():
    (mirror / name).parent.mkdir(parents=True, exist_ok=True)
    (mirror / name).write_bytes(content)
    print(name)
PYTHON
}

install_kvferry() {
  rm -f "$build/installed"
  offline_openssl "$site"
  CUDAARCHS=${CUDAARCHS:-native} python3 -m pip install --quiet --disable-pip-version-check \
    --no-index --no-deps --no-build-isolation --config-settings build-dir="$build/cmake" \
    --config-settings cmake.define.KVFERRY_CUDA=ON "$build/source"
  touch "$build/installed"
}

# Uses the cores that the build leaves idle, so that the tests find bytecode and a warm page cache.
warm_imports() {
  nice python3 -m compileall -qq -j 0 -x '/transformers/models/.*/(modeling|modular)_' "$site" &
  python3 -c 'import torch._dynamo, torch._inductor.compile_fx, torchvision, triton'
  wait
  python3 -c 'import vllm.entrypoints.llm, vllm.v1.worker.gpu_worker' &
  # Until this is cached, each engine starts a process that imports vLLM again to find it out.
  python3 -c 'from vllm import ModelRegistry as r; r.models["LlamaForCausalLM"].inspect_model_cls()'
  wait
}

pack=$(cksum <offline/vllm.tar.xz)
if [[ $pack != "$(cat "$build/unpacked" 2>/dev/null)" ]]; then
  stage unpack
  make_environment
  echo "$pack" >"$build/unpacked"
  fresh=yes
fi

export PATH=$venv/bin:$PATH PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE # Every engine would compile its imports again.
# vLLM's torch.compile passes need a later PyTorch than 2.11. These CUDA graphs do without them.
export VLLM_USE_BREAKABLE_CUDAGRAPH=1
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0 # Neither is in the pack.

[[ ! ${fresh:-} ]] || warm_imports >"$build/warm-imports.log" 2>&1 &
changed=$(mirror_sources)
if [[ $changed || ! -f $build/installed ]]; then
  stage build
  install_kvferry
fi
stage imports
wait
require_gpu

if [[ ${1:-} == serving ]]; then
  stage bench
  # These warm-ups need packages that the pack lacks.
  warm_ups='{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'
  exec python3 -m kvferry bench "$@" --engine-flags "--kernel-config '$warm_ups'"
fi
stage test
[[ $# -gt 0 ]] || set -- tests/vllm
exec python3 -m pytest "$@"
