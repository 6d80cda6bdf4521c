"""Describes a worker's tensors as caches."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .._cache import Cache, Plane
from .._errors import InvalidArgument
from ._groups import is_state
from ._layers import Layer, View
from ._messages import Section


def _split_name(name: str) -> tuple[str, int]:
    """The name without the layer's number, and that number."""
    number = re.search(r"(?<![^.])[0-9]+(?![^.])", name)
    if number is None:
        return name, 0
    return f"{name[: number.start()]}*{name[number.end() :]}", int(number[0])


def _plane_name(pattern: str, view: View) -> str:
    """Layers of one group may differ in dtype or shape, and are then different planes."""
    shape = [
        extent
        for axis, extent in zip(view.axes.split(), view.array.shape, strict=True)
        if axis == "dim"
    ]
    heads = 1 if view.heads is None else view.heads.total
    dtype = str(view.array.dtype).removeprefix("torch.")
    return f"{pattern} {view.role} {dtype}[{','.join(map(str, [heads, *shape]))}]"


def describe(
    config: VllmConfig, layout: KVCacheConfig, tensors: Mapping[str, torch.Tensor], model: str
) -> dict[Section, Cache]:
    modules = config.compilation_config.static_forward_context
    # A layer that reads another's cache is in a group too, but has no memory of its own.
    owners = {name for tensor in layout.kv_cache_tensors for name in tensor.layers}
    found: dict[Section, dict[str, dict[int, View]]] = defaultdict(lambda: defaultdict(dict))
    for number, group in enumerate(layout.kv_cache_groups):
        for name, spec in group.kv_cache_specs.items():
            if name not in owners:
                continue
            pattern, index = _split_name(name)
            try:
                layer = Layer(config, index, modules[name], spec, tensors[name], layout.num_blocks)
                views = layer.views(is_state(group))
            except (AttributeError, LookupError, RuntimeError, ValueError) as error:
                raise InvalidArgument(
                    f"kvferry cannot describe the cache of {name}, a {type(spec).__name__}: "
                    f"{error!r}"
                ) from error
            for view in views:
                found[Section(number, view.unit)][_plane_name(pattern, view)][index] = view
    return {
        section: _cache(config, layout, section, planes, model) for section, planes in found.items()
    }


def _cache(
    config: VllmConfig,
    layout: KVCacheConfig,
    section: Section,
    planes: Mapping[str, Mapping[int, View]],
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
                format=first.format,
                tokens_per_row=section.unit,
                state=is_state(group),
                block_tokens=group.block_size if rows else None,
            )
        )
    shards = parallel.decode_context_parallel_size
    shard = (parallel.rank % shards, shards, parallel.cp_kv_cache_interleave_size)
    dealt = rows and group.dcp_sharded and shards > 1
    return Cache(described, model=model, token_shard=shard if dealt else None)
