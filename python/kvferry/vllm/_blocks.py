"""Describes attention caches of unknown layout as opaque blocks that only vLLM can read."""

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import MultiComponentSpec

from .._engine.planes import PlaneView, join_words
from ._layers import LayerCache


def block_views(layer: LayerCache, state: bool) -> list[PlaneView]:
    """The layer's planes as whole blocks. With `state`, one block covers the whole request."""
    spec, parallel = layer.spec, layer.config.parallel_config
    token_shards = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    unit = 1 if state else spec.block_size * token_shards
    description = _layout_description(layer)
    if token_shards > 1:
        description += f" dcp={token_shards}x{parallel.cp_kv_cache_interleave_size}"
        heads = layer.shard(1)
    elif parts := _parts_by_head(layer):
        axes = "block dim head dim"
        return [
            PlaneView(
                join_words("block", name),
                part,
                axes,
                layer.kv_heads,
                description,
                unit,
                neutral=False,
            )
            for name, part in parts.items()
        ]
    else:
        # Treat a rank's whole block as one head. The model's KV head count tells which ranks hold
        # copies only if the block holds plain attention's keys and values.
        plain = isinstance(layer.module, Attention)
        heads = layer.shard(1, layer.distinct_ranks if plain else spec.max_tp_shards)
    array = _whole_blocks(layer).unsqueeze(1)
    axes = "block head" + " dim" * (array.ndim - 2)
    return [PlaneView("block", array, axes, heads, description, unit, neutral=False)]


def _layout_description(layer: LayerCache) -> str:
    """Everything that could change a block's byte layout, the GPU's generation included."""
    tensor, capability = layer.tensor, current_platform.get_device_capability()
    token_major = tensor.shape[1] > 1 and tensor.stride(1) < tensor.stride(2)
    return join_words(
        current_platform.device_name + (str(capability.major) if capability else ""),
        type(layer.module).__name__,
        layer.module.get_attn_backend().__name__,
        getattr(layer.module, "isa", ""),
        layer.encoding,
        f"block={layer.spec.block_size}",
        f"kernel_rows={_kernel_rows(layer)}",
        "NHD" if token_major else "",
    )


def _kernel_rows(layer: LayerCache) -> int:
    """The rows in a block as the layer's kernel sees it.

    For a compressed or self-addressed layer, vLLM may bind smaller blocks than it registers.
    """
    if layer.spec.tokens_per_state > 1 or not layer.spec.uses_slot_mapping:
        bound = getattr(layer.module, "kv_cache", None)
        if isinstance(bound, torch.Tensor) and bound.ndim >= 3:
            return int(bound.shape[-2])
    return int(layer.tensor.shape[2])


def _whole_blocks(layer: LayerCache) -> torch.Tensor:
    tensor = layer.tensor
    if _kernel_rows(layer) == tensor.shape[2]:
        return torch.unflatten(tensor, 0, (layer.blocks, -1))
    # The kernel's smaller blocks are spread over the whole page, padding included.
    items = layer.spec.page_size_bytes // tensor.element_size()
    return tensor.as_strided((layer.blocks, items), (tensor.stride(0), 1))


def _parts_by_head(layer: LayerCache) -> dict[str, torch.Tensor]:
    """The tensor's parts as [block, kernel block, head, item].

    Empty unless each head is known to be stored separately.
    """
    spec = layer.spec
    declared = spec.kv_head_major_slots or isinstance(spec, MultiComponentSpec)
    if not declared and layer.backend != "CPU_ATTN":  # CPU_ATTN packs each head separately.
        return {}
    parts = {}
    for name, part in spec.slice_for_tp_transfer(layer.tensor).items():
        inner = sorted(range(2, part.ndim), key=part.stride, reverse=True)
        in_memory_order = part.permute(0, 1, *inner)
        if part.shape[1] != spec.num_kv_heads or not in_memory_order[0, 0].is_contiguous():
            return {}
        parts[name] = in_memory_order.view(*part.shape[:2], -1).unflatten(0, (layer.blocks, -1))
    return parts
