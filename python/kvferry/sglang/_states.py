"""Describes recurrent state: by head for Mamba 2 and Gated DeltaNet, and otherwise whole."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MambaPool

from .._engine.planes import STATE_AXES, PlaneView
from ._rows import HeadLayout


def state_views(pool: Any, index: int, layout: HeadLayout) -> list[PlaneView]:
    if type(pool) is not MambaPool:
        raise ValueError(f"it does not know the layout of a {type(pool).__name__}")
    if pool.enable_linear_replayssm or pool.enable_linear_replayssm_spec or pool._slot_siblings:
        raise ValueError("part of the recurrent state is outside its pool, as with ReplaySSM")
    ssm, convolutions = pool.mamba_cache.temporal[index], pool.mamba_cache.conv
    device = ssm.device.type  # Another device's kernels may reorder a head's state.
    if len(convolutions) == 1 and (inputs := _inputs(pool, ssm, layout)):
        kind = f"{device} {'gated_deltanet' if 'q' in inputs else 'mamba2'}"
        views = [PlaneView("ssm", ssm, STATE_AXES, layout.shard(ssm.shape[1]), kind)]
        sizes = [heads * width for heads, width, _ in inputs.values()]
        sections = convolutions[0][index].split(sizes, dim=1)
        for (name, (heads, width, distinct)), rows in zip(inputs.items(), sections, strict=True):
            array, held = rows.unflatten(1, (heads, width)), layout.shard(heads, distinct)
            views.append(PlaneView(f"conv_{name}", array, STATE_AXES, held, kind))
        return views
    parts = {"state": ssm} | {f"conv {n}": conv[index] for n, conv in enumerate(convolutions)}
    return [
        PlaneView(name, part[:, None], _axes(part), layout.shard(1), f"{device} whole")
        for name, part in parts.items()
        if part.numel()
    ]


def _axes(part: torch.Tensor) -> str:
    return "block head" + " dim" * (part.ndim - 1)


def _inputs(pool: Any, ssm: Any, layout: HeadLayout) -> dict[str, tuple[int, int, int | None]]:
    """Each input of the convolution, in order: its heads, their width, and how many ranks differ.

    Empty unless the state has the shapes of Mamba 2 or Gated DeltaNet.
    """
    conv = pool.mamba_cache.conv[0]
    if ssm.ndim != 4 or conv.ndim != 4 or pool.conv_slice_axis != 0 or not ssm.numel():
        return {}
    _, heads, head_width, state_width = ssm.shape
    groups, rest = divmod(conv.shape[2] - heads * head_width, 2 * state_width)
    if groups <= 0 or rest:
        return {}
    values = (heads, head_width, None)
    if pool.conv_shard_groups is not None:
        keys = (groups, state_width, None)
        declared = [count * width * layout.size for count, width, _ in (keys, keys, values)]
        return {"q": keys, "k": keys, "v": values} if pool.conv_shard_groups == declared else {}
    if layout.state_groups is None:
        return {}
    shared = (groups, state_width, layout.state_groups if groups == 1 else None)
    return {"x": values, "b": shared, "c": shared}
