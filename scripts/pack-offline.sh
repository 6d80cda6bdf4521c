#!/usr/bin/env bash
# Packs UCX, NIXL and GoogleTest into offline/, for scripts/gpu.sh on a machine with no network.
#
#   scripts/pack-offline.sh [PYTHON]      that machine's Python (default: 3.12)
#
# Run it on Debian or Ubuntu, with a package index; it needs no GPU. The other machine needs the same
# kind of processor, CUDA 13, and a glibc and libstdc++ no older.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
source scripts/pack-common.sh

echo "== UCX, NIXL, OpenSSL's headers and GoogleTest"
pack_ucx
pack_nixl
pack_openssl_headers
fetch_deb googletest
mv "$work/deb/usr/src/googletest" "$site/"

archive site
