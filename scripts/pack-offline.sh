#!/usr/bin/env bash
# Packs UCX, NIXL, GoogleTest and FlashInfer into offline/, for scripts/gpu.sh on a machine with no network.
#
#   scripts/pack-offline.sh [PYTHON [ARCH]]      that machine's Python and GPU (default: 3.12 9.0a)
#
# Run it on Debian or Ubuntu, with a package index, nvcc and 8 GB in $TMPDIR; it needs no GPU. The other
# machine needs the same kind of processor, the same major version of CUDA, and a glibc and libstdc++
# no older. $MAX_JOBS limits the compile jobs.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
arch=${2:-9.0a}
if [[ ! $arch =~ ^[0-9]+\.[0-9][af]?$ ]]; then
  echo "expected a GPU architecture such as 9.0a, not '$arch'" >&2
  exit 2
fi
tvm_ffi=apache-tvm-ffi==0.1.16
source scripts/pack-common.sh

echo "== UCX, NIXL, OpenSSL's headers, TVM FFI and GoogleTest"
pack_ucx
pack_nixl
pack_openssl_headers
pack "$site" "$tvm_ffi"
fetch_deb googletest
mv "$work/deb/usr/src/googletest" "$site/"

echo "== FlashInfer, whose top-k module takes minutes to compile"
# The CuTe DSL, which one of its top-k kernels needs, is too large to take along.
peer=$work/peer
pack "$peer" flashinfer-python==0.7.8
pip install --quiet --no-compile torch==2.11.0 "$tvm_ffi" ninja numpy nvidia-ml-py packaging requests tqdm
PYTHONPATH=$peer FLASHINFER_WORKSPACE_BASE=$work FLASHINFER_CUDA_ARCH_LIST=$arch python -B - <<'PYTHON'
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
mv "$peer"/*flashinfer* "$site/"

archive site
