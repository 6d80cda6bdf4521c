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
if [[ $# -gt 2 || ! $python =~ ^3\.[0-9]+$ || ! $arch =~ ^[0-9]+\.[0-9][af]?$ ]]; then
  echo "expected a Python such as 3.12 and a GPU architecture such as 9.0a, not '$*'" >&2
  exit 2
fi
ucx=$(grep -om1 'libucx-cu13[^"]*' pyproject.toml)
nixl=$(grep -om1 'nixl-cu13[^"]*' pyproject.toml)
tvm_ffi=apache-tvm-ffi==0.1.16
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
site=$work/site

python3 -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
pack() {
  pip install --quiet --no-compile --no-deps --only-binary :all: --python-version "$python" \
    --target "$1" "${@:2}"
}

echo "== UCX, TVM FFI and GoogleTest"
pack "$site" "$ucx" "$tvm_ffi"
rm -r "$site"/libucx/{bin,share} "$site"/libucx*.libs/libgomp*
# Each library is there under three names, and is loaded as *.so.0.
find "$site/libucx/lib" -type f \( ! -name '*.so.0' -o -name '*perftest*' \) -delete
(cd "$work" && apt-get download -qq googletest && dpkg-deb --extract googletest_*.deb deb)
mv "$work/deb/usr/src/googletest" "$site/"

echo "== NIXL, with only what its UCX back end needs on one host"
pack "$work/nixl" "$nixl"
(
  cd "$work/nixl"
  kept=(.nixl_cu13.mesonpy.libs/{libnixl_capi.so,plugins/libplugin_UCX.so}
    nixl_cu13.libs/ucx/libuc{t_cuda,m_cuda,t_cma}.so*)
  cp --parents --target-directory "$site" "${kept[@]}" nixl_cu13/__init__.py
  ldd "${kept[@]}" | grep -o '=> /.*nixl_cu13.* ' | cut -c 4- | sed 's/ $//' |
    xargs -d '\n' realpath --relative-to . | sort -u | xargs cp --parents --target-directory "$site"
)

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

mkdir -p offline
tar --create --xz --owner 0 --group 0 --file "$work/site.tar.xz" --directory "$site" .
mv "$work/site.tar.xz" offline/
du -h offline/site.tar.xz
