#!/usr/bin/env bash
# Packs DeepGEMM and SGLang's kernels into offline/sparse.tar.xz. `scripts/gpu-vllm.sh sparse` adds
# them to vLLM, so that the suites `topk` and `sparse` find their peers.
#
#   scripts/pack-sparse.sh [PYTHON]      that machine's Python (default: 3.12)
#
# It needs a package index and 2 GB in $TMPDIR, and no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
source scripts/pack-common.sh

echo "== DeepGEMM, whose CUTLASS headers DeepSelect needs too"
pack "$work/vllm" "vllm==$(sed -n 's/^vllm=//p' scripts/vllm-env.sh)"
mkdir "$site"
mv "$work/vllm/vllm/third_party/deep_gemm" "$site/"

echo "== SGLang, which compiles its kernels on first use"
pack "$work/sglang" "sglang==$(sed -n 's/^sglang=//p' scripts/sglang-env.sh)" \
  "$(grep -om1 'apache-tvm-ffi==[0-9.]*' scripts/sglang-env.sh)"
rm -r "$work"/sglang/{bin,sglang/{multimodal_gen,test}}
find "$work/sglang/sglang" -name '*.so' -delete
mv "$work"/sglang/* "$site/"

echo "== compressing"
archive sparse
