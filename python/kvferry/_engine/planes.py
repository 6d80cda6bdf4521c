"""What all engines need to describe their tensors as the planes of docs/store-format.md."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._cache import Plane
from .._errors import InvalidArgument
from .._spec import Heads

ROW_AXES = "block head token dim"
STATE_AXES = "block head dim dim"
FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
SCALED_LATENT_BYTES = 656  # 512 fp8 values, a float32 scale for each 128, and 64 bfloat16.

_HEAD_COUNT = re.compile(r"kv_heads$|key_value_heads$|head_kv$|(attention|query)_groups$")


@dataclass(frozen=True)
class PlaneView:
    """One layer of one plane."""

    role: str
    array: torch.Tensor
    axes: str
    heads: Heads | None
    """None if the plane is replicated."""
    format: str = ""
    unit: int = 1
    """The tokens that move together: 1 for rows, or a block's tokens for an opaque block."""
    neutral: bool = True
    """Whether `role` and `format` mean the same in every engine."""

    @property
    def variant(self) -> str:
        """What a plane's name adds if the model's layers differ in shape or encoding."""
        extents = zip(self.axes.split(), self.array.shape, strict=True)
        shape = [self.heads.total if self.heads else 1, *(n for a, n in extents if a == "dim")]
        dtype = str(self.array.dtype).removeprefix("torch.")
        encoding = self.format if self.neutral else ""
        return join_words(f"{dtype}[{','.join(map(str, shape))}]", encoding)


def make_plane(
    name: str,
    views: Mapping[int, PlaneView],
    engine: str,
    state: bool,
    block_tokens: int | None = None,
) -> Plane:
    """`views` are by layer id. A format that only this `engine` knows gets its name."""
    first = next(iter(views.values()))
    if len(formats := {view.format for view in views.values()}) > 1:
        raise InvalidArgument(f"the layers {name} have several formats: {sorted(formats)}")
    return Plane(
        name,
        {layer: view.array for layer, view in views.items()},
        axes=first.axes,
        heads=first.heads,
        replicated=first.heads is None,
        format=first.format if first.neutral else f"{engine} {first.format}",
        tokens_per_row=first.unit,
        state=state,
        block_tokens=block_tokens,
    )


def join_words(*words: str) -> str:
    return " ".join(filter(None, words))


def head_shard(held: int, rank: int, size: int, distinct: int | None = None) -> Heads:
    """A rank's heads, if each of `size` ranks holds `held` and at most `distinct` ranks differ."""
    shards = distinct if distinct is not None and size % distinct == 0 else size
    start = held * (rank // (size // shards))
    return Heads(start, start + held, held * shards)


def distinct_ranks(held: int, size: int, head_counts: Collection[int]) -> int | None:
    """The most ranks that can hold different KV heads; None if all can.

    In doubt this overestimates. Mistaking copies for different heads only fails a transfer between
    unequal layouts, but mistaking different heads for copies corrupts the cache.
    """
    if held > 1 or not head_counts:
        return None
    return math.gcd(size, math.lcm(*head_counts))


def head_counts_in(fields: Mapping[Any, Any]) -> Iterator[int]:
    """Every KV head count in a model's configuration. Window layers often have their own."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from head_counts_in(value)
        elif _HEAD_COUNT.search(str(name)):
            values = value if isinstance(value, list | tuple) else [value]
            yield from (count for count in values if isinstance(count, int) and count > 0)


def split_planar(tensor: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits blocks that hold `width` bytes for each token, followed by all tokens' scales."""
    blocks, heads, tokens, _ = tensor.shape
    flat = tensor.view(blocks, heads, -1)
    values, scales = flat[..., : tokens * width], flat[..., tokens * width :]
    return values.unflatten(2, (tokens, -1)), scales.unflatten(2, (tokens, -1))
