"""Describes one layer of SGLang's pools of plain, latent and sparse attention."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool

from .._engine.planes import (
    FP8_FORMATS,
    ROW_AXES,
    SCALED_LATENT_BYTES,
    PlaneView,
    distinct_ranks,
    head_shard,
    split_planar,
)
from .._spec import Heads


@dataclass(frozen=True)
class HeadLayout:
    """How a model's heads are spread over the ranks that serve one request."""

    rank: int
    size: int
    counts: frozenset[int]
    """The candidates for a layer's total number of KV heads, from the model's configuration."""
    state_groups: int | None = None
    """The groups of a Mamba 2 layer, if the configuration names them."""

    def shard(self, held: int, distinct: int | None = None) -> Heads:
        return head_shard(held, self.rank, self.size, distinct)


def row_kind(pool: Any) -> Hashable:
    """Equal for pools whose rows have one shape and encoding. Refuses a pool that is not known."""
    # Subclasses keep other data behind the same members.
    if type(pool) is MHATokenToKVPool:
        return pool.head_dim, pool.v_head_dim, pool.dtype
    if type(pool) in (MLATokenToKVPool, DSATokenToKVPool):
        return pool.kv_cache_dim, pool.dtype
    raise ValueError(f"it does not know the layout of a {type(pool).__name__}")


def row_views(pool: Any, index: int, heads: HeadLayout) -> list[PlaneView]:
    if type(pool) is MHATokenToKVPool:
        return _keys_and_values(pool, index, heads)
    views = _latent(pool, index)
    return views + _index(pool, index) if type(pool) is DSATokenToKVPool else views


def _by_page(slots: torch.Tensor, page_size: int) -> torch.Tensor:
    """From [slot, head, dim] to [page, head, token, dim]."""
    whole = slots[: len(slots) - len(slots) % page_size]
    return torch.unflatten(whole, 0, (-1, page_size)).transpose(1, 2)


def _encoding(pool: Any) -> str:
    if pool.dtype in FP8_FORMATS:
        return FP8_FORMATS[pool.dtype]
    if not pool.dtype.is_floating_point or pool.dtype.itemsize == 1:
        raise ValueError(f"it does not know rows of {pool.dtype}")
    return ""


def _keys_and_values(pool: Any, index: int, layout: HeadLayout) -> list[PlaneView]:
    if pool.is_quantized_kv_cache:
        raise ValueError("the keys and values have scales in buffers of their own")
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        raise ValueError(f"it does not know the layout {pool.kv_cache_layout!r}")
    heads = layout.shard(pool.head_num, distinct_ranks(pool.head_num, layout.size, layout.counts))
    views = []
    for role, rows in (("k", pool.k_buffer[index]), ("v", pool.v_buffer[index])):
        pages = rows if pool.kv_cache_layout == "hnd" else _by_page(rows, pool.page_size)
        views.append(PlaneView(role, pages, ROW_AXES, heads, _encoding(pool)))
    return views


def _latent(pool: Any, index: int) -> list[PlaneView]:
    if pool.kv_scale_buffer is not None:
        raise ValueError("the latents have scales in buffers of their own")
    if not len(rows := pool.kv_buffer[index]):  # The layer reads another layer's.
        return []
    pages = _by_page(rows, pool.page_size)
    if not pool.dsa_kv_cache_store_fp8:
        return [PlaneView("latent", pages, ROW_AXES, None, _encoding(pool))]
    if pool.kv_cache_dim == SCALED_LATENT_BYTES and not pool.kv_scale_ue8m0:
        return [PlaneView("latent", pages, ROW_AXES, None, "fp8_e4m3_scaled")]
    encoding = f"fp8_e4m3_scaled {'ue8m0' if pool.kv_scale_ue8m0 else 'float32'}"
    return [PlaneView("latent", pages, ROW_AXES, None, encoding, neutral=False)]


def _index(pool: Any, index: int) -> list[PlaneView]:
    if pool.index_kpool != 1:
        raise ValueError("the index keys are pooled over several tokens")
    if torch.version.hip or pool.index_page_size != pool.page_size:
        raise ValueError("the index keys are in an order of this device's own")
    if not len(buffer := pool.index_key_cache.buffer[index]):  # The layer reuses a selection.
        return []
    pages = buffer.view(len(buffer), 1, pool.page_size, -1)
    keys, scales = split_planar(pages, pool.index_key_bytes_per_token)
    # SGLang rotates these keys and vLLM does not, so neither may read the other's.
    encoding = f"hadamard {'fp4_e2m1' if pool.use_fp4_indexer else 'fp8_e4m3'}_scaled"
    return [
        PlaneView("index_key", keys, ROW_AXES, None, encoding, neutral=False),
        PlaneView("index_scale", scales, ROW_AXES, None, encoding, neutral=False),
    ]
