# shellcheck shell=bash
# What gpu-vllm.sh and gpu-sglang.sh share. They source it in the repository's root with $engine set,
# define warm_imports, and call install_all.
#
# All goes into a virtual environment in build/gpu-$engine, and a second run redoes only what changed.
# $KVFERRY_SOURCE names another tree to install kvferry from, such as an earlier release's.
# $CUDAARCHS names the architectures to build for (default: the machine's GPU).
source scripts/gpu-common.sh

if [[ ! -f offline/$engine.tar.xz ]]; then
  echo "there is no offline/$engine.tar.xz; scripts/pack-$engine.sh makes it" >&2
  exit 2
fi
build=$PWD/build/gpu-$engine
venv=$build/venv
site=$venv/lib/$(python3 -c 'import sys; print("python%d.%d" % sys.version_info[:2])')/site-packages
stage() { echo "== $1 (at $SECONDS s)"; }

# is_unpacked NAME: whether offline/NAME.tar.xz is the same as at the last `mark_unpacked NAME`.
is_unpacked() { cksum <"offline/$1.tar.xz" | cmp -s - "$build/$1.unpacked"; }
mark_unpacked() { cksum <"offline/$1.tar.xz" >"$build/$1.unpacked"; }

make_environment() {
  rm -rf "$build"
  python3 -m venv --without-pip "$venv"
  unpack "$engine" "$site"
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

# Uses the cores that the build leaves idle, so that the engines find bytecode and a warm page cache.
warm_up() {
  nice python3 -m compileall -qq -j 0 -x '/transformers/models/.*/(modeling|modular)_' "$site" &
  python3 -c 'import torch._dynamo, torch._inductor.compile_fx, torchvision, triton'
  wait
  warm_imports
}

install_all() {
  local fresh='' changed
  if ! is_unpacked "$engine"; then
    stage unpack
    make_environment
    mark_unpacked "$engine"
    fresh=yes
  fi
  export PATH=$venv/bin:$PATH PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
  unset PYTHONDONTWRITEBYTECODE # Every engine would compile its imports again.

  [[ ! $fresh ]] || warm_up >"$build/warm-imports.log" 2>&1 &
  changed=$(mirror_sources)
  if [[ $changed || ! -f $build/installed ]]; then
    stage build
    install_kvferry
  fi
  stage imports
  wait
  require_gpu
}
