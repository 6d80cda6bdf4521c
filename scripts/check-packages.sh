#!/usr/bin/env bash
# Tries the wheel, the sdist and the git URL of the last commit with each Python, with and without nvcc.
#
#   scripts/check-packages.sh PYTHON...
#
# Each is a whole build. Hiding the CUDA toolkit takes a mount namespace.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- python3

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet . "$work/source"
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet build
"$work/tools/bin/python" -m build --sdist --outdir "$work" "$work/source" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
sdist=$(echo "$work"/*.tar.gz)
toolkit=$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")

with() { "$@"; }
without() { unshare --map-root-user --mount sh -c 'mount -t tmpfs none "$0" && exec "$@"' "$toolkit" "$@"; }

for python; do
  for nvcc in with without; do
    rm -f "$work"/*.whl
    $nvcc "$python" -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir "$work" "$sdist"
    for package in "$work"/*.whl "$sdist" "git+file://$work/source"; do
      $nvcc scripts/try-package.sh "$python" "$package" >"$work/log" 2>&1 &&
        grep -qx "It was built $nvcc CUDA." "$work/log" || { cat "$work/log"; exit 1; }
      echo "ok: $("$python" --version), $nvcc nvcc, ${package##*/}"
    done
  done
done
