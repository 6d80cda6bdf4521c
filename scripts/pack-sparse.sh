#!/usr/bin/env bash
# Packs DeepGEMM, SGLang's kernels and FlashInfer's top-k into offline/sparse.tar.xz.
# scripts/gpu-vllm.sh adds them to vLLM, so that the suites `topk` and `sparse` find their peers.
#
#   scripts/pack-sparse.sh [PYTHON]      that machine's Python (default: 3.12)
#
# It needs a package index, nvcc 13 and 8 GB in $TMPDIR, and no GPU. $MAX_JOBS limits the compile jobs.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
tvm_ffi=$(grep -om1 'apache-tvm-ffi==[0-9.]*' scripts/sglang-env.sh)
source scripts/pack-common.sh

echo "== DeepGEMM, whose CUTLASS headers DeepSelect needs too"
pack "$work/vllm" "vllm==$(sed -n 's/^vllm=//p' scripts/vllm-env.sh)"
mkdir "$site"
mv "$work/vllm/vllm/third_party/deep_gemm" "$site/"

echo "== SGLang, which compiles its kernels on first use"
pack "$work/sglang" "sglang==$(sed -n 's/^sglang=//p' scripts/sglang-env.sh)" "$tvm_ffi"
rm -r "$work"/sglang/{bin,sglang/{multimodal_gen,test}}
find "$work/sglang/sglang" -name '*.so' -delete
mv "$work"/sglang/* "$site/"

echo "== FlashInfer, whose top-k module takes minutes to compile"
# The CuTe DSL, which one of its top-k kernels needs, is too large to take along.
peer=$work/flashinfer
pack "$peer" flashinfer-python==0.7.8
pip install --quiet --no-compile torch==2.11.0 "$tvm_ffi" ninja numpy nvidia-ml-py packaging requests tqdm
PYTHONPATH=$peer FLASHINFER_WORKSPACE_BASE=$work FLASHINFER_CUDA_ARCH_LIST=9.0a python -B - <<'PYTHON'
import shutil
from flashinfer.jit import env
from flashinfer.jit.topk import gen_topk_module

module = gen_topk_module()
module.build()
# Its C++ sources make way for the result, in the place where it looks before it compiles.
shutil.rmtree(env.FLASHINFER_DATA)
module.aot_path.parent.mkdir(parents=True)
shutil.copy(module.jit_library_path, module.aot_path)
PYTHON
find "$peer" \( -name '*.cu' -o -name '*.cuh' \) -delete
mkdir "$site/top-k-only" # A vLLM engine that found it would call its other kernels.
mv "$peer"/*flashinfer* "$site/top-k-only/"

echo "== compressing"
archive sparse
