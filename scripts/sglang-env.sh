#!/usr/bin/env bash
# Makes a virtual environment in which SGLang's current release runs on the CPU, for `make test-sglang`.
#
#   scripts/sglang-env.sh FOLDER
#
# SGLang's Python code is the wheel's, unchanged. No kernel package exists for the CPU, so a module whose
# functions all raise stands in for it, and the engines use PyTorch's own operators.
set -euo pipefail
cd "$(dirname "$0")/.."

sglang=1.0.1
torch=2.15.0 # What its Rust tree core was linked against.
router=0.3.2

folder=${1:?expected the folder to make}
"${PYTHON:-python3}" -m venv --clear "$folder"
python=$folder/bin/python
install() { "$python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }

install "torch==$torch" torchvision==0.29.2 transformers==5.19.0 "sglang-router==$router" pytest pytest-timeout \
  aiohttp apache-tvm-ffi==0.1.11 blake3 dill distro easydict einops fastapi gguf interegular IPython \
  jsonschema llguidance loguru 'meteorjson<4' mistral_common msgspec ninja nvidia-ml-py openai==2.8.0 \
  openai-harmony==0.0.4 partial_json_parser prometheus-client protobuf psutil pybase64 pydantic \
  python-dateutil python-multipart pyzmq requests scipy sentencepiece==0.2.1 setproctitle soundfile \
  tiktoken uvicorn uvloop watchfiles xxhash zstandard
install --no-deps "sglang==$sglang" compressed-tensors==0.18.0 xgrammar==0.2.9

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
cp tests/sglang/missing_kernels.py "$site/sgl_kernel.py"
