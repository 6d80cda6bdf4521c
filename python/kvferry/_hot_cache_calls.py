"""Passes a hot cache's calls to the C++ library."""

from collections.abc import Mapping
from typing import Any

from . import _checks, _core, _frameworks
from ._cache import Cache


class EagerCalls:
    """A `batch` holds a step's lengths, block table and seats."""

    def __init__(self, native: _core.HotCache, hot: Cache) -> None:
        self._native, self._hot = native, hot
        self.planes: dict[int, list[str]] = {}
        """The planes' names, by layer."""
        for plane in hot.spec.planes:
            for layer in plane.layers:
                self.planes.setdefault(layer, []).append(plane.name)

    def fetch(
        self, layer: int, indices: Any, batch: tuple[Any, ...], out: Any, stream: Any = None
    ) -> Any:
        handle = self._handle(stream)
        gpu = -1 if self._hot._gpu is None else self._hot._gpu

        def allocate(rows: int, columns: int) -> Any:
            own = None if stream is None else handle
            return _frameworks.empty_indices(indices, gpu, rows, columns, own)

        return self._native.fetch(layer, indices, (*batch, handle), out, allocate)

    def write(
        self, layer: int, rows: Mapping[str, Any], batch: tuple[Any, ...], stream: Any = None
    ) -> None:
        arrays = {
            _checks.text(name, "a plane's name"): _frameworks.borrow_array(array, "rows")
            for name, array in rows.items()
        }
        self._native.write(layer, arrays, (*batch, self._handle(stream)))

    def invalidate_seat(self, seat: int, start: int, stream: Any = None) -> None:
        self._native.invalidate_seat(seat, start, self._handle(stream))

    def invalidate_seats(self, seats: Any, starts: Any, stream: Any = None) -> None:
        self._native.invalidate_seats(seats, starts, self._handle(stream))

    def _handle(self, stream: Any) -> int:
        return _frameworks.stream_handle(stream, self._hot._current_stream)
