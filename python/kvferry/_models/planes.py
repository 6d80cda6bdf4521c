"""The planes that each kind of layer keeps, given its dimensions."""

from collections.abc import Iterable
from dataclasses import replace

from .shapes import Layers, Planes, PlaneShape

_VALUES_PER_INDEX_SCALE = 128


def attention(
    layers: Layers,
    heads: int,
    dim: int,
    dtype: str = "bfloat16",
    *,
    value_dim: int | None = None,
    window: int | None = None,
) -> Planes:
    suffix = "_window" if window else ""
    return (
        PlaneShape(f"k{suffix}", layers, dim, heads, dtype, window=window),
        PlaneShape(f"v{suffix}", layers, value_dim or dim, heads, dtype, window=window),
    )


def indexer(layers: Layers, dim: int = 128, tokens_per_row: int = 1) -> Planes:
    """DeepSeek's planar block: fp8 keys, then their scales."""
    scales = -(-dim // _VALUES_PER_INDEX_SCALE)
    return (
        PlaneShape("index_key", layers, dim, None, "float8_e4m3fn", tokens_per_row),
        PlaneShape(
            "index_scale", layers, scales, None, "float32", tokens_per_row, follows="index_key"
        ),
    )


def state(name: str, layers: Layers, dim: int, heads: int | None, dtype: str) -> PlaneShape:
    return PlaneShape(name, layers, dim, heads, dtype, state=True)


def convolution(layers: Layers, kernel: int, dtype: str, **sections: tuple[int, int]) -> Planes:
    """The state of a causal convolution: its last `kernel - 1` inputs.

    Each of `sections` is (heads, channels per head). Sections are sharded separately, so each
    becomes a plane.
    """
    if kernel == 1:
        return ()
    return tuple(
        state(f"conv_{name}", layers, (kernel - 1) * channels, heads, dtype)
        for name, (heads, channels) in sections.items()
    )


def delta_net(
    layers: Layers,
    *,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    kernel: int,
    dtype: str = "bfloat16",
    ssm_dtype: str = "float32",
) -> Planes:
    """Gated DeltaNet and Kimi Delta Attention."""
    keys, values = (key_heads, key_dim), (value_heads, value_dim)
    return (
        state("ssm", layers, key_dim * value_dim, value_heads, ssm_dtype),
        *convolution(layers, kernel, dtype, q=keys, k=keys, v=values),
    )


def mamba2(
    layers: Layers,
    *,
    heads: int,
    head_dim: int,
    groups: int,
    state_size: int,
    kernel: int,
    dtype: str,
    ssm_dtype: str,
) -> Planes:
    grouped = (groups, state_size)
    return (
        state("ssm", layers, head_dim * state_size, heads, ssm_dtype),
        *convolution(layers, kernel, dtype, x=(heads, head_dim), b=grouped, c=grouped),
    )


def merge(planes: Iterable[PlaneShape]) -> Planes:
    """Joins planes that differ only in their layers."""
    layers: dict[PlaneShape, list[int]] = {}
    for plane in planes:
        layers.setdefault(replace(plane, layers=()), []).extend(plane.layers)
    return tuple(replace(plane, layers=_compact(own)) for plane, own in layers.items())


def _compact(layers: list[int]) -> Layers:
    run = range(min(layers), max(layers) + 1)
    return run if len(run) == len(layers) else tuple(sorted(layers))
