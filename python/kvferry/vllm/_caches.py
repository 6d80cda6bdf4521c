"""Describes a vLLM worker's tensors as kvferry caches, one for each section."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec

from .._cache import Cache
from .._engine.orders import CacheSection
from .._engine.planes import PlaneView, make_plane
from .._errors import InvalidArgument
from ._blocks import block_views
from ._groups import is_state, moved_groups
from ._hisparse import group_in_plain_engine, has_host_pool, own_layers
from ._layers import LayerCache, is_index
from ._plane_names import PlaneNames
from ._rows import row_views
from ._states import state_views


def describe(
    config: VllmConfig, layout: KVCacheConfig, tensors: Mapping[str, torch.Tensor], model: str
) -> dict[CacheSection, Cache]:
    """Only makes views of the tensors, so it may be called again for another `model`."""
    modules, names = config.compilation_config.static_forward_context, PlaneNames(config, layout)
    # A layer that shares another layer's cache is in a group too, but has no memory of its own.
    owners = {path for tensor in layout.kv_cache_tensors for path in tensor.layers}
    found: dict[CacheSection, dict[str, dict[int, PlaneView]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    claimed: dict[tuple[str, int], str] = {}
    for number, group in moved_groups(layout).items():
        blocks = layout.pool_num_blocks(int(group.host_resident))
        for path in filter(owners.__contains__, own_layers(config, layout, group)):
            spec = group.kv_cache_specs[path]
            try:
                counts = names.head_counts(path)
                layer = LayerCache(config, modules[path], spec, tensors[path], blocks, counts)
                views = _views(layer, is_state(group))
            except (AttributeError, LookupError, RuntimeError, ValueError) as error:
                raise InvalidArgument(
                    f"kvferry cannot describe the cache of {path}, a {type(spec).__name__}: "
                    f"{error!r}"
                ) from error
            layer_id = names.layer_id(path)
            for view in views:
                meaning = names.meaning(path, view)
                if (other := claimed.setdefault((meaning, layer_id), path)) != path:
                    raise InvalidArgument(
                        f"kvferry cannot tell the caches of {other} and {path} apart: both are "
                        f"{meaning!r} of layer {layer_id}"
                    )
                section = _section(layout, number, layer, view.unit)
                found[section][names.name(path, spec, view)][layer_id] = view
    return {
        section: _cache(config, layout, section, planes, model) for section, planes in found.items()
    }


def _section(layout: KVCacheConfig, group: int, layer: LayerCache, unit: int) -> CacheSection:
    """The name omits the block size, so that unequal sizes give an error that names both."""
    kind = "rows" if unit == 1 else "blocks"
    # With or without HiSparse, so that a peer that has it can take the keys and the rows apart.
    may_use_hisparse = hasattr(layer.config.model_config.hf_text_config, "index_topk")
    if (may_use_hisparse or has_host_pool(layout)) and _is_index(layer):
        kind = f"index {kind}"
    return CacheSection(group, unit, f"{group_in_plain_engine(layout, group)}/{kind}")


def _is_index(layer: LayerCache) -> bool:
    return isinstance(layer.spec, AttentionSpec) and is_index(layer.spec)


def _views(layer: LayerCache, state: bool) -> list[PlaneView]:
    if isinstance(layer.module, PrefillPrefixLMAttention):
        raise ValueError("its rows depend on the tokens after them")
    if isinstance(layer.spec, MambaSpec):
        return state_views(layer)
    return (None if state else row_views(layer)) or block_views(layer, state)


def _cache(
    config: VllmConfig,
    layout: KVCacheConfig,
    section: CacheSection,
    planes: Mapping[str, Mapping[int, PlaneView]],
    model: str,
) -> Cache:
    group, parallel = layout.kv_cache_groups[section.group], config.parallel_config
    rows = section.unit == 1 and not is_state(group)
    block_tokens = group.block_size if rows else None
    described = [
        make_plane(name, views, "vllm", is_state(group), block_tokens)
        for name, views in planes.items()
    ]
    shards = parallel.decode_context_parallel_size
    shard = (parallel.rank % shards, shards, parallel.cp_kv_cache_interleave_size)
    token_sharded = rows and group.dcp_sharded and shards > 1
    return Cache(described, model=model, token_shard=shard if token_sharded else None)
