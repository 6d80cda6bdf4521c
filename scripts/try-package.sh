#!/usr/bin/env bash
# Installs a package in a new virtual environment outside the checkout, and runs the demo there.
#
#   scripts/try-package.sh PYTHON PACKAGE [CUDA]
#
# PACKAGE is a wheel's or sdist's absolute path, or a git URL. A wheel must install with no compiler.
# With CUDA, it is an error if the package has no GPU code.
set -euo pipefail
python=${1:?expected a Python} package=${2:?expected a package}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$python" -m venv "$work/venv"
cd "$work"
unset PYTHONPATH
if [[ $package == *.whl ]]; then
  PATH=$work/venv/bin venv/bin/pip install --quiet --no-cache-dir --only-binary :all: "$package"
else
  venv/bin/pip install --quiet --no-cache-dir "$package"
fi
venv/bin/kvferry demo
venv/bin/kvferry doctor
if grep -q nv_fatbin venv/lib/*/site-packages/kvferry/_core*.so; then
  echo "It was built with CUDA."
else
  echo "It was built without CUDA."
  [ "${3:-}" != CUDA ]
fi
