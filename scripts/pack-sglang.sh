#!/usr/bin/env bash
# Packs SGLang and NIXL into offline/sglang.tar.xz, for scripts/gpu-sglang.sh on a Hopper machine
# with no network.
#
#   scripts/pack-sglang.sh [PYTHON]      that machine's Python (default: 3.12)
#
# Run it on Debian or Ubuntu, with a package index, zstd and 4 GB in $TMPDIR; it needs no GPU.
#
# The pack stays under 61.5 MB, so it has only what dense models need. Its FlashAttention 3 is for
# bf16 heads of 128 without soft capping; other models need Triton's attention.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
source scripts/pack-common.sh

kernels=0.4.4 # Linked against PyTorch 2.11, which the release's own is not.
# What SGLang imports, less what gpu-sglang.sh expects of the machine. Revise them when SGLang's
# version changes.
dependencies=(
  annotated-types==0.9.0 anyio==4.17.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 cffi==2.1.1 click==8.5.1
  compressed-tensors==0.18.0 dill==0.4.1 distro==1.9.0 fastapi==0.170.4 filelock==4.7.0 gguf==0.19.0
  httpcore2==2.18.4 httpx2==2.18.4 huggingface-hub==2.8.0 idna==3.22 jiter==0.21.0
  jsonschema-specifications==2025.9.1 jsonschema==4.26.0 loguru==0.8.0 meteorjson==3.13.0
  msgspec==0.23.0 openai-harmony==0.0.4 openai==2.8.0 opentelemetry-api==1.46.2
  partial-json-parser==0.2.1.1.post7 pybase64==1.6.0 pycparser==3.12 pydantic-core==2.50.5
  pydantic==2.14.4 python-multipart==0.0.37 pyzmq==27.3.0 referencing==0.37.0 rpds-py==2026.9.1
  setproctitle==1.3.8 sniffio==1.3.1 soundfile==0.14.0 starlette==1.11.2 transformers==5.19.0
  truststore==0.10.5 typing-extensions==4.16.0 typing-inspection==0.4.5 uvicorn==0.58.0
  xgrammar==0.2.9 zstandard==0.26.0
)

echo "== UCX, NIXL, OpenSSL's headers and the build's back end"
pack_for_engine

echo "== SGLang and its dependencies"
pack "$work/sglang" "sglang==$(sed -n 's/^sglang=//p' scripts/sglang-env.sh)" "sglang-kernel==$kernels" \
  "${dependencies[@]}"
cd "$work/sglang"
rm -r bin sglang/{multimodal_gen,test} sgl_kernel/{sm100,flashmla_ops.*}
find sglang -name '*.so' -delete
# Until this release, FlashAttention 3 was a part of the kernel package.
echo 'from sgl_kernel.flash_attn import *' >sgl_fa3.py
# This fusion for small batches needs the CuTe DSL, which is too large.
sed -i 's/else self\._select_mode(gate_up_proj, hidden_size)/else None/' sglang/srt/layers/dual_gemm.py

echo "== GPU code"
strip sgl_kernel/sm90/*.so
quantised_weights=GemmUniversal
python "$OLDPWD/scripts/trim_gpu_code.py" 90 "$quantised_weights" sgl_kernel/sm90/*.so
# After the element type, the template has the flags causal, local, soft cap, ragged and paged.
needed='ELi128ENS_10bfloat16_tEfNS_4arch4Sm90ELb.ELb.ELb0ELb.ELb1E'
heads_of_192=ILi192EEEEEELi
python "$OLDPWD/scripts/trim_gpu_code.py" 90 "FwdSm80|$heads_of_192|FwdSm90(?!.*$needed)" sgl_kernel/flash_ops.*
fallocate --dig-holes sgl_kernel/flash_ops.*
mv ./* "$site/"
cd "$OLDPWD"

echo "== compressing"
archive sglang
