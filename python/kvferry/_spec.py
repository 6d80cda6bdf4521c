"""`Heads`, `PlaneSpec` and `CacheSpec`: describe a cache without its memory."""

from __future__ import annotations

from dataclasses import dataclass

from . import _checks, _core
from ._errors import InvalidArgument


@dataclass(frozen=True)
class Heads:
    """The heads [start, stop) that a rank holds, of `total` in the model."""

    start: int
    stop: int
    total: int

    def __post_init__(self) -> None:
        for name in ("start", "stop", "total"):
            object.__setattr__(self, name, _checks.integer(getattr(self, name), f"Heads' {name}"))
        if not 0 <= self.start < self.stop <= self.total:
            raise InvalidArgument(
                f"heads are [{self.start}, {self.stop}); "
                f"expected one or more within [0, {self.total})"
            )

    @classmethod
    def shard(cls, *, total: int, size: int, rank: int) -> Heads:
        """The heads of tensor-parallel rank `rank` out of `size` ranks.

        With more ranks than heads, neighbouring ranks hold the same head.
        """
        integer = _checks.integer
        return cls(
            *_core.shard_heads(
                integer(total, "total"), integer(size, "size"), integer(rank, "rank")
            )
        )


@dataclass(frozen=True, match_args=False)
class PlaneSpec:
    """What a plane holds, without its addresses or its axis order."""

    name: str
    dtype: str
    item_bytes: int
    format: str
    row_shape: tuple[int, ...]
    layers: tuple[int, ...]
    heads: Heads
    tokens_per_row: int
    window: int | None
    state: bool
    group: str
    block_tokens: int | None


@dataclass(frozen=True, match_args=False)
class CacheSpec:
    """The description of a cache without its memory. Hashable and picklable."""

    model: str
    token_shard: tuple[int, int, int]
    planes: tuple[PlaneSpec, ...]
