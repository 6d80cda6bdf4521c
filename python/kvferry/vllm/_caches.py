"""Describes a vLLM worker's tensors as kvferry caches, one for each section."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec

from .._cache import Cache, Plane
from .._engine.orders import CacheSection
from .._engine.planes import PlaneView
from .._errors import InvalidArgument
from ._blocks import block_views
from ._groups import is_state
from ._layers import LayerCache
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
    for number, group in enumerate(layout.kv_cache_groups):
        for path, spec in group.kv_cache_specs.items():
            if path not in owners:
                continue
            try:
                counts = names.head_counts(path)
                layer = LayerCache(
                    config, modules[path], spec, tensors[path], layout.num_blocks, counts
                )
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
                found[CacheSection(number, view.unit)][names.name(path, spec, view)][layer_id] = (
                    view
                )
    return {
        section: _cache(config, layout, section, planes, model) for section, planes in found.items()
    }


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
    described = []
    for name, views in planes.items():
        first = next(iter(views.values()))
        if len(formats := {view.format for view in views.values()}) > 1:
            raise InvalidArgument(f"the layers {name} have several formats: {sorted(formats)}")
        described.append(
            Plane(
                name,
                {index: view.array for index, view in views.items()},
                axes=first.axes,
                heads=first.heads,
                replicated=first.heads is None,
                format=first.format if first.neutral else f"vllm {first.format}",
                tokens_per_row=section.unit,
                state=is_state(group),
                block_tokens=group.block_size if rows else None,
            )
        )
    shards = parallel.decode_context_parallel_size
    shard = (parallel.rank % shards, shards, parallel.cp_kv_cache_interleave_size)
    token_sharded = rows and group.dcp_sharded and shards > 1
    return Cache(described, model=model, token_shard=shard if token_sharded else None)
