"""Describes attention caches of known per-token layout as engine-neutral planes."""

import torch
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from .._engine.planes import FP8_FORMATS, ROW_AXES, SCALED_LATENT_BYTES, PlaneView, split_planar
from ._layers import LayerCache

# Back ends whose memory really is [block, head, token, dim]. Others may use their own order within
# a block, although their tensor has the same shape.
KEY_VALUE_BACKENDS = frozenset(
    {
        "CUTLASS_MSA",
        "FLASH_ATTN",
        "FLASH_ATTN_DIFFKV",
        "FLASHINFER",
        "FLASHINFER_TS",
        "FLEX_ATTENTION",
        "MINIMAX_M3_SPARSE",
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_FLASH_ATTN",
        "TRITON_FLASHINFER",
        "TRITON_MSA",
    }
)
LATENT_BACKENDS = frozenset(
    {
        "CPU_MLA",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASH_ATTN_MLA_SPARSE_FA4",
        "FLASHINFER_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHINFER_MLA_SPARSE_SM90",
        "FLASHMLA",
        "FLASHMLA_SPARSE",
        "TOKENSPEED_MLA",
        "TRITON_MLA",
    }
)
# On ROCm, the other back ends reuse the names above for shuffled layouts.
_ROCM_BACKENDS = frozenset({"TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_MLA"})

_INDEX_WIDTH = 128


def row_views(layer: LayerCache) -> list[PlaneView] | None:
    """The layer's planes by row, or None unless its back end, spec and encoding are all known."""
    spec, backend = layer.spec, layer.backend
    if type(spec) not in (AttentionSpec, MLAAttentionSpec):
        return None
    if spec.num_head_slots is not None or spec.tokens_per_state != 1:
        return None
    if current_platform.is_rocm() and backend not in _ROCM_BACKENDS:
        return None
    if type(spec) is AttentionSpec:
        return _keys_and_values(layer)
    if backend in LATENT_BACKENDS:
        return _latent(layer)
    # Match the exact class: other models' subclasses store other data behind the same back end.
    match type(layer.module).__name__:
        case "MiniMaxM3IndexerCache":
            return _minimax_index(layer)
        case "DeepseekV32IndexerCache":
            return _deepseek_index(layer)
    return None


def _unscaled_tensor(layer: LayerCache) -> tuple[torch.Tensor, str] | None:
    """The tensor and its format if a row is one number per dim, with no scale; otherwise None."""
    spec = layer.spec
    if spec.state_content_bytes is not None:
        return None
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        return None
    if spec.dtype.is_floating_point and spec.dtype.itemsize > 1:
        return layer.tensor, ""
    # Bytes are fp8 only if the spec says so; the layer then tells which kind.
    encoding = FP8_FORMATS.get(spec.dtype, layer.encoding if spec.kv_quant_mode else "")
    if spec.dtype.itemsize > 1 or encoding not in FP8_FORMATS.values():
        return None
    if current_platform.is_fp8_fnuz():
        encoding += "fnuz"
    # Back ends differ in whether they declare fp8 as such or as bytes.
    return layer.tensor.view(torch.uint8), encoding


def _keys_and_values(layer: LayerCache) -> list[PlaneView] | None:
    if (plain := _unscaled_tensor(layer)) is None:
        return None
    (tensor, encoding), heads = plain, layer.kv_heads
    widths = [layer.spec.head_size, layer.spec.head_size_v]
    if layer.backend in KEY_VALUE_BACKENDS:
        halves = zip("kv", tensor.split(widths, dim=3), strict=True)
        return [
            PlaneView(role, half, ROW_AXES, heads, encoding)
            for role, half in halves
            if half.shape[3]
        ]
    if layer.backend == "CPU_ATTN" and layer.module.isa == "vec" and not encoding:
        # The CPU's plain kernel keeps a head's block as K [dim, token], then V [token, dim].
        tokens = tensor.shape[2]
        keys, values = tensor.view(*tensor.shape[:2], -1).split([tokens * w for w in widths], dim=2)
        return [
            PlaneView("k", keys.unflatten(2, (-1, tokens)), "block head dim token", heads),
            PlaneView("v", values.unflatten(2, (tokens, -1)), ROW_AXES, heads),
        ]
    return None


def _latent(layer: LayerCache) -> list[PlaneView] | None:
    if (plain := _unscaled_tensor(layer)) is not None:
        return [PlaneView("latent", plain[0], ROW_AXES, None, plain[1])]
    layout = layer.backend, layer.encoding, layer.spec.state_content_bytes
    if layout == ("FLASHMLA_SPARSE", "fp8_ds_mla", SCALED_LATENT_BYTES):
        return [PlaneView("latent", layer.tensor, ROW_AXES, None, "fp8_e4m3_scaled")]
    return None


def _minimax_index(layer: LayerCache) -> list[PlaneView] | None:
    if layer.encoding == "nvfp4":
        keys, scales = split_planar(layer.tensor, layer.module.head_dim // 2)
        return [
            PlaneView("index_key", keys, ROW_AXES, None, "fp4_e2m1_scaled"),
            PlaneView("index_scale", scales, ROW_AXES, None, "fp8_e4m3"),
        ]
    plain = _unscaled_tensor(layer)
    return None if plain is None else [PlaneView("index_key", plain[0], ROW_AXES, None, plain[1])]


def _deepseek_index(layer: LayerCache) -> list[PlaneView] | None:
    if (layer.spec.dtype, layer.spec.head_size) != (torch.uint8, _INDEX_WIDTH + 4):
        return None
    keys, scales = split_planar(layer.tensor, _INDEX_WIDTH)
    # Blackwell's kernels keep four exponents where the others keep one float32.
    scale = "ue8m0" if mqa_logits_use_mx_scales() else "float32"
    return [
        PlaneView("index_key", keys, ROW_AXES, None, "fp8_e4m3_scaled"),
        PlaneView("index_scale", scales, ROW_AXES, None, scale),
    ]
