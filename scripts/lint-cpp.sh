#!/usr/bin/env bash
# Checks the C++ and CUDA code: format, the order of folders, clang-tidy. `make lint` runs this.
set -euo pipefail
cd "$(dirname "$0")/.."

git ls-files -z '*.cpp' '*.h' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
python scripts/check_includes.py src

# Flags are given here, not taken from a build, so that both back ends' files are checked. The
# analyzer's deep mode would take as long again as all else.
package() { python -c "import $1; print($1.__path__[0])"; }
flags=(-Xclang -analyzer-config -Xclang mode=shallow -std=c++20 -Iinclude -Isrc -Ibench -Itests
  -DKVFERRY_VERSION='""' -DKVFERRY_TESTS_FOLDER='""'
  -DKVFERRY_UCX_LIBRARY='""' -DKVFERRY_NIXL_LIBRARY='""'
  -isystem "$(package libucx)/include" -isystem "$(package nanobind)/include"
  -isystem "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
tidy() { xargs -0 -r -P "$(nproc)" -I{} clang-tidy --quiet {} -- "${flags[@]}" "$@"; }

git ls-files -z '*.cpp' ':!*/cuda/*' ':!*/emulator/*' | tidy
git ls-files -z '*/emulator/*.cpp' | tidy -iquote tests/emulator -Itests/emulator
nvcc=$(command -v nvcc) || { echo "clang-tidy needs the CUDA toolkit, and there is no nvcc" >&2; exit 1; }
cuda=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
git ls-files -z '*/cuda/*.cpp' | tidy -isystem "$cuda/include"
git ls-files -z '*.cu' | tidy -x cuda --cuda-host-only --cuda-path="$cuda" -nocudalib \
  -isystem "$cuda/include" -isystem "$cuda/include/cccl" -Wno-unknown-cuda-version
