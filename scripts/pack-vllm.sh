#!/usr/bin/env bash
# Packs vLLM, NIXL and LMCache into offline/vllm.tar.xz, for scripts/gpu-vllm.sh on a Hopper machine
# with no network.
#
#   scripts/pack-vllm.sh [PYTHON]      that machine's Python (default: 3.12)
#
# Run it on Debian or Ubuntu, with a package index, zstd and 2 GB in $TMPDIR; it needs no GPU. The
# first run compiles LMCache into build/lmcache, which takes nvcc 13, that Python with its headers, and
# 8 GB more. $MAX_JOBS limits the compile jobs.
#
# The pack stays under 61.5 MB, so it has only what tests/vllm and the serving benchmark need: no
# quantised weights, DeepGEMM or FlashInfer, and of FlashAttention only version 3: for heads of up to 64
# and, except in fp8, for heads of 128 and latent attention. vllm-router is too large.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-3.12}
source scripts/pack-common.sh

# What vLLM imports in the tests, less what gpu-vllm.sh expects of the machine. pip cannot choose
# these itself, since it would bring PyTorch too. Revise them when vLLM's version changes.
dependencies=(
  annotated-types==0.8.0 anyio==4.16.0 apache-tvm-ffi==0.1.16 blake3==1.0.12 cachetools==8.0.5
  cbor2==6.3.0 click==8.5.1 compressed-tensors==0.20.1 fastapi==0.136.3 filelock==4.7.0
  httpcore2==2.18.4 httpx2==2.18.4 huggingface-hub==2.8.0 idna==3.22 ijson==3.6.0 jiter==0.21.0
  jmespath==1.1.0 jsonschema-specifications==2025.9.1 jsonschema==4.26.0 llguidance==1.7.6
  loguru==0.8.0 meteorjson==3.13.0 mistral-common==1.13.1 model-hosting-container-standards==0.1.16
  msgspec==0.23.0 openai==3.76.1 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7
  prometheus-fastapi-instrumentator==8.1.0 pybase64==1.5.4 pycountry==26.2.16 pydantic-core==2.50.5
  pydantic-extra-types==2.11.1 pydantic==2.14.4 python-json-logger==4.2.0 python-multipart==0.0.37
  pyzmq==27.3.0 referencing==0.37.0 rpds-py==2026.9.1 setproctitle==1.3.8 sniffio==1.3.1
  starlette==1.11.2 transformers==5.27.1 truststore==0.10.5 typing-extensions==4.16.0
  typing-inspection==0.4.5 uvicorn==0.58.0 watchfiles==1.3.0 xgrammar==0.2.9
)
# Likewise for LMCache, whose server keeps its cache in host memory only.
lmcache=0.5.7.post1
lmcache_dependencies=(cffi==2.1.1 cryptography==51.0.1 opentelemetry-api==1.46.2)

# The published extension does not load with PyTorch 2.11, and LMCache would then copy in Python.
build_lmcache() (
  "python$python" -m venv "$work/builder"
  PATH=$work/builder/bin:$PATH
  pip install --quiet --no-compile torch==2.11.0 grpcio-tools==1.78.0 ninja numpy 'setuptools<81' \
    setuptools-scm
  TORCH_CUDA_ARCH_LIST=9.0 CFLAGS='-O3 -DNDEBUG' pip wheel --quiet --no-deps --no-build-isolation \
    --no-cache-dir --no-binary lmcache --wheel-dir build/lmcache "lmcache==$lmcache"
)

echo "== UCX, NIXL, OpenSSL's headers and the build's back end"
pack_for_engine

echo "== LMCache and its dependencies"
wheel=build/lmcache/lmcache-$lmcache-cp${python/./}-cp${python/./}-linux_$(uname -m).whl
[[ -f $wheel ]] || build_lmcache
pack "$work/lmcache" "$wheel" "${lmcache_dependencies[@]}"
rm -r "$work"/lmcache/{bin,cffi,cffi-*,lmcache/{tools,lmcache_fs.*,lmcache_redis.*}}
find "$work"/lmcache/{lmcache,cryptography} -name '*.so' -exec strip {} +
mv "$work"/lmcache/* "$site/"

echo "== vLLM and its dependencies"
pack "$work/vllm" "vllm==$(sed -n 's/^vllm=//p' scripts/vllm-env.sh)" "${dependencies[@]}"
cd "$work/vllm"
rm -r bin mistral_common/data pycountry/locales vllm/{vllm-rs,_deepselect_C*,_flashkda_C*} \
  vllm/third_party/{deep_gemm,fmha_sm100,tml_fa4} vllm/vllm_flash_attn/{cute,_vllm_fa2_C*} \
  vllm/entrypoints/serve/instrumentator/static/* tvm_ffi/{3rdparty,include,src}
find vllm -name '*.so' -exec strip {} +
# vLLM calls this as it shuts down, and PyTorch 2.11 has it only under a private name.
sed -i 's/torch\.accelerator\.empty_host_cache()/torch._C._host_emptyCache()/' \
  vllm/distributed/parallel_state.py
# DeepSeek V3.2 imports the CuTe DSL, which is too large, for a kernel that only Blackwell runs.
cat >vllm/models/deepseek_v32/nvidia/ops/fused_q_cutedsl.py <<'PYTHON'
fused_q_cutedsl = None
is_fused_q_cutedsl_supported = lambda *arguments, **options: False
PYTHON
# vLLM's copy of LMCache's connector needs a later LMCache, and LMCache's own needs names that vLLM
# has dropped. These stand in for them, for models with full attention only.
cat >vllm/distributed/kv_transfer/kv_connector/v1/lmcache_mp_connector.py <<'PYTHON'
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.sched.output import CachedRequestData

kinds = {kv.AttentionSpec: kv.KVCacheSpecKind.FULL_ATTENTION}
kv.get_kv_cache_spec_kind = lambda spec: kinds[type(spec)]
kv.KVCacheGroup.kv_cache_spec = property(lambda group: group)
CachedRequestData.resumed_req_ids = frozenset()  # A resumed request now comes as a new one.

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
PYTHON

echo "== GPU code"
other_models='fp32_router_gemm|minimax|inkling|muse_spark|hy_v4|4ergo'
quantised_weights='Marlin|machete|reorder_tensor'
# FlashAttention's template has the size of a value head just before the element type.
other_head_sizes='FlashAttnFwdSm90.*EEELi((96|192|256)ENS_[0-9]+(half|bfloat16|float_e4m3)|128ENS_12float_e4m3)_t'
python "$OLDPWD/scripts/trim_gpu_code.py" 90 "$other_models|$quantised_weights|$other_head_sizes" \
  vllm/_*.so vllm/vllm_flash_attn/*.so
mv ./* "$site/"
cd "$OLDPWD"

echo "== compressing"
archive vllm
