#!/usr/bin/env bash
# Installs SGLang and kvferry on a Hopper machine with no network, and tests or measures there.
#
#   scripts/gpu-sglang.sh [PYTEST_ARGUMENT...]      default: the tests that need a GPU
#   scripts/gpu-sglang.sh serving [OPTION...]       kvferry bench serving --engine sglang
#
# SGLang comes from offline/sglang.tar.xz, which scripts/pack-sglang.sh makes. The machine needs what
# gpu-vllm.sh lists, with PyTorch 2.11 itself, and protobuf, SciPy, SentencePiece and xxhash.
# gpu-engine.sh has further settings.
set -euo pipefail
cd "$(dirname "$0")/.."
engine=sglang
source scripts/gpu-engine.sh

warm_imports() { python3 -c 'import sglang.srt.entrypoints.http_server, sglang.srt.models.registry'; }

# The pack has an earlier kernel package, and neither the Rust tree core, DeepGEMM nor FlashInfer.
export SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python
export SGLANG_ENABLE_JIT_DEEPGEMM=0 SGLANG_IS_FLASHINFER_AVAILABLE=0
install_all

if [[ ${1:-} == serving ]]; then
  stage bench
  exec python3 -m kvferry bench "$@" --engine sglang \
    --engine-flags '--attention-backend fa3 --sampling-backend pytorch --grammar-backend none'
fi
stage test
[[ $# -gt 0 ]] || set -- tests/sglang/test_gpu.py \
  tests/sglang/test_topk.py::test_a_graph_selects_from_each_replays_scores
exec python3 -m pytest "$@"
