"""`HotCache`: fetches the rows that top-k selects from a cache in host memory."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar, cast

from . import _checks, _core, _frameworks
from ._cache import Cache
from ._errors import InvalidArgument
from ._hot_cache_calls import EagerCalls

Array = TypeVar("Array")


@dataclass(frozen=True, match_args=False)
class HotStats:
    """Counts since a hot cache was made. A row counts once for each request and fetch."""

    hits: int
    misses: int
    out_of_range: int
    """Indices, new rows and seats that were skipped because they were out of range."""
    bookkeeping_bytes: int
    """The memory that the hot cache has allocated on its device for its own tables."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


def _traced_calls(eager: EagerCalls, hot: Cache, shared: list[list[int]]) -> Any:
    """None unless the hot cache's arrays are PyTorch's, since a graph can name no others."""
    arrays = {
        layer: [plane._arrays[layer] for plane in hot._planes if layer in plane._arrays]
        for layer in eager.planes
    }
    torch = sys.modules.get("torch")
    if torch is None or not all(torch.is_tensor(a) for own in arrays.values() for a in own):
        return None
    from ._hot_cache_operators import TracedCalls

    return TracedCalls(eager, arrays, shared)


class HotCache:
    """Keeps the rows that sparse attention selects from a host cache in a small, fast cache.

    On a GPU the methods return at once, and a graph can capture all but `stats`. Keep the object
    alive as long as any graph that uses it.

    Args:
        host: The whole cache. Pinned, if `hot` is on a GPU.
        hot: The planes and layers to keep rows of, with `slots` rows for each request.
        slots: The rows that a request keeps in each layer.
        k, next_n: A request selects at most `k * next_n` rows in a step.
        shared: Lists of layers that share one selection.
    """

    def __init__(
        self,
        host: Cache,
        hot: Cache,
        *,
        slots: int,
        k: int,
        next_n: int = 1,
        shared: Iterable[Iterable[int]] = (),
        stream: Any = None,
    ) -> None:
        lists = _checks.items(shared, "shared", "lists of layer ids")
        if not all(isinstance(ids, Iterable) for ids in lists):
            raise _checks.invalid_value("shared", lists, "lists of layer ids, such as [[0, 1]]")
        self._hot = _checks.instance(hot, Cache, "hot")
        layer_lists = [_checks.layers(ids) for ids in lists]
        self._native = _core.HotCache(
            _checks.instance(host, Cache, "host")._native,
            hot._native,
            _checks.integer(slots, "slots"),
            _checks.integer(k, "k"),
            _checks.integer(next_n, "next_n"),
            layer_lists,
            self._stream(stream),
        )
        self._eager = EagerCalls(self._native, hot)
        self._traced = _traced_calls(self._eager, hot, layer_lists)

    @property
    def seats(self) -> int:
        """How many requests fit. Seat `s` owns `slots` rows of `hot`, from row `s * slots`."""
        return self._native.seats

    def fetch(
        self,
        layer: int,
        indices: Array,
        *,
        lengths: Any,
        block_table: Any,
        seats: Any = None,
        out: Array | None = None,
        stream: Any = None,
    ) -> Array:
        """Fetches the selected rows that are missing, and returns their rows in `hot`, as int32.

        Args:
            indices: `[requests * next_n, k]`, as `topk` gives them without a block table. The
                result is -1 for -1, and for any index that is out of range.
            lengths: Each request's tokens, the step's own included; 0 for padding.
            block_table: `[requests, blocks]`, of the host cache.
            seats: Each request's seat; by default 0, 1, 2, ... -1 is padding.
            out: Receives the result. It may be `indices`, if those are int32.
        """
        number, batch = _checks.integer(layer, "layer", bits=32), (lengths, block_table, seats)
        if self._is_traced(stream):
            return cast(Array, self._traced.fetch(number, indices, batch, out))
        return cast(Array, self._eager.fetch(number, indices, batch, out, stream))

    def write(
        self,
        layer: int,
        rows: Any,
        *,
        lengths: Any,
        block_table: Any,
        seats: Any = None,
        stream: Any = None,
    ) -> None:
        """Writes each request's last tokens to the host, and to their slots if they have any.

        `rows` is `[requests * next_n, ...]`, or for a layer of several planes a mapping from name
        to such an array. The other arguments are as for `fetch`.
        """
        number, batch = _checks.integer(layer, "layer", bits=32), (lengths, block_table, seats)
        if not isinstance(rows, Mapping):
            names = self._eager.planes.get(number, [""])
            if len(names) > 1:
                raise InvalidArgument(
                    f"layer {number} has the planes {names}; expected rows to map each to its array"
                )
            rows = {names[0]: rows}
        if self._is_traced(stream):
            self._traced.write(number, rows, batch)
        else:
            self._eager.write(number, rows, batch, stream)

    def invalidate(self, seats: Any, start: Any = None, *, stream: Any = None) -> None:
        """Drops the cached rows of `seats` in all layers: from token `start` on, or all rows.

        `seats` and `start` are both integers, or both vectors on the hot cache's device. In a
        vector, seat -1 is padding.
        """
        if isinstance(seats, Integral) or getattr(seats, "ndim", None) == 0:
            seat = _checks.integer(seats, "the seat")
            token = 0 if start is None else _checks.integer(start, "start")
            if self._is_traced(stream):
                self._traced.invalidate_seat(seat, token)
            else:
                self._eager.invalidate_seat(seat, token, stream)
        elif self._is_traced(stream):
            self._traced.invalidate_seats(seats, start)
        else:
            self._eager.invalidate_seats(seats, start, stream)

    def stats(self, *, stream: Any = None) -> HotStats:
        """Waits for `stream`, and returns the counts."""
        return HotStats(**self._native.stats(self._stream(stream)))

    def _is_traced(self, stream: Any) -> bool:
        """An operator runs on the graph's stream, so a call that names a stream is not one."""
        can_be = self._traced is not None and self._traced.can_be_traced and stream is None
        return can_be and _frameworks.is_tracing(sys.modules["torch"])

    def _stream(self, stream: Any) -> int:
        return _frameworks.stream_handle(stream, self._hot._current_stream)

    def __repr__(self) -> str:
        return f"<kvferry.HotCache of {self.seats} seats in {self._hot!r}>"
