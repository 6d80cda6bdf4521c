"""A hot cache's calls as PyTorch operators, so that `torch.compile` keeps its graph.

Each operator declares the hot cache's arrays as changed in place. That keeps a compiler from
dropping a call, and from moving it past another call or past attention's reads.

In place of a view it names the whole tensor. Inductor reads and writes the wrong memory when it
copies a changed input that has a storage offset (seen in PyTorch 2.11 and 2.16).
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from ._errors import InvalidArgument
from ._frameworks import lists_as_tensors
from ._hot_cache_calls import EagerCalls

_ARRAYS = "Tensor(a!)[] arrays, SymInt cache"
_BATCH = "Tensor? lengths, Tensor? block_table, Tensor? seats"
_COPIES = (
    "the compiled graph copies a hot cache's arrays, which is slow; give each layer a tensor of "
    "its own, read it only after the layer's last call, and use the back end inductor"
)

# A graph cannot hold a Python object, so it refers to its hot cache by number.
_BY_NUMBER: "WeakValueDictionary[int, TracedCalls]" = WeakValueDictionary()
_numbers = count(1)


class TracedCalls:
    """Records the calls of `EagerCalls` in a graph."""

    def __init__(
        self,
        eager: EagerCalls,
        arrays: Mapping[int, Sequence[torch.Tensor]],
        shared: Iterable[Sequence[int]],
    ) -> None:
        """`arrays` are those of the hot cache, by layer."""
        self.eager = eager
        # After a graph break, the compiler must not trace the way into the library.
        for name in ("fetch", "write", "invalidate_seat", "invalidate_seats"):
            setattr(eager, name, torch.compiler.disable(getattr(eager, name)))
        self.written = {layer: _wholes([own]) for layer, own in arrays.items()}
        self.fetched = self.written | {
            min(layers): _wholes(arrays[layer] for layer in layers) for layers in shared if layers
        }
        self.all = _wholes(arrays.values())
        # PyTorch forgets the whole of a view that is detached, or that has another type.
        storages = {whole.untyped_storage().data_ptr() for whole in self.all}
        are_apart = len(storages) == len(self.all)
        self.can_be_traced = are_apart and all(whole.storage_offset() == 0 for whole in self.all)
        self._number = next(_numbers)
        _BY_NUMBER[self._number] = self

    def fetch(self, layer: int, indices: Any, batch: tuple[Any, ...], out: Any) -> Any:
        indices, *batch_tensors = lists_as_tensors(torch, indices, *batch)
        expected = (torch.int32, indices.shape, indices.device)
        if out is not None and (out.dtype, out.shape, out.device) != expected:
            raise InvalidArgument("out must be int32, with the shape and the device of indices")
        arrays = _of_layer(self.fetched, layer)
        result = torch.ops.kvferry.hot_fetch(arrays, self._number, layer, indices, *batch_tensors)
        return result if out is None else out.copy_(result)

    def write(self, layer: int, rows: Mapping[str, Any], batch: tuple[Any, ...]) -> None:
        arrays, names = _of_layer(self.written, layer), self.eager.planes[layer]
        if set(rows) != set(names):
            raise InvalidArgument(f"rows has the planes {list(rows)}, and layer {layer} {names}")
        new_rows = [rows[name].detach() for name in names]
        torch.ops.kvferry.hot_write(
            arrays, self._number, layer, new_rows, *lists_as_tensors(torch, *batch)
        )

    def invalidate_seat(self, seat: int, start: int) -> None:
        torch.ops.kvferry.hot_invalidate_seat(self.all, self._number, seat, start)

    def invalidate_seats(self, seats: Any, starts: Any) -> None:
        torch.ops.kvferry.hot_invalidate_seats(
            self.all, self._number, *lists_as_tensors(torch, seats, starts)
        )


def _whole(array: torch.Tensor) -> torch.Tensor:
    return array if array._base is None else array._base


def _wholes(layers: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    wholes = (_whole(array) for own in layers for array in own)
    return list({id(whole): whole for whole in wholes}.values())


def _of_layer(arrays: Mapping[int, list[torch.Tensor]], layer: int) -> list[torch.Tensor]:
    if layer not in arrays:
        raise InvalidArgument(f"the hot cache has no layer {layer}")
    return arrays[layer]


def _find(number: int) -> TracedCalls:
    if (calls := _BY_NUMBER.get(number)) is None:
        raise InvalidArgument("the hot cache that this graph was compiled with is gone")
    return calls


@contextmanager
def _working_on(given: list[torch.Tensor], own: list[torch.Tensor]) -> Iterator[None]:
    """A compiler may pass copies of the arrays, and then counts on the originals staying as they
    are. The library knows only the originals, so the two trade contents for the call."""
    pairs = [pair for pair in zip(given, own, strict=True) if not _same_memory(*pair)]
    if pairs:
        warnings.warn(_COPIES, RuntimeWarning, stacklevel=1)
    _swap_contents(pairs)
    try:
        yield
    finally:
        _swap_contents(pairs)


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.data_ptr() == other.data_ptr()


def _swap_contents(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for one, other in pairs:
        saved = one.clone()
        one.copy_(other)
        other.data.copy_(saved)  # Through `data`, so that autograd sees no change.


def _fetch(arrays: list[torch.Tensor], cache: int, layer: int, indices: Any, *batch: Any) -> Any:
    calls = _find(cache)
    with _working_on(arrays, calls.fetched[layer]):
        return calls.eager.fetch(layer, indices, batch, None)


def _write(arrays: list[torch.Tensor], cache: int, layer: int, rows: Any, *batch: Any) -> None:
    calls = _find(cache)
    with _working_on(arrays, calls.written[layer]):
        calls.eager.write(layer, dict(zip(calls.eager.planes[layer], rows, strict=True)), batch)


def _invalidate_seat(_: list[torch.Tensor], cache: int, seat: int, start: int) -> None:
    _find(cache).eager.invalidate_seat(seat, start)


def _invalidate_seats(_: list[torch.Tensor], cache: int, seats: Any, starts: Any) -> None:
    _find(cache).eager.invalidate_seats(seats, starts)


def _shape_of_fetch(arrays: Any, cache: int, layer: int, indices: Any, *batch: Any) -> Any:
    return indices.new_empty(indices.shape, dtype=torch.int32)


def _define(schema: str, run: Callable[..., Any], shape_only: Callable[..., Any]) -> None:
    name, parameters = schema.split("(", 1)
    tags = (torch.Tag.needs_fixed_stride_order,)
    torch.library.define(f"kvferry::{name}", f"({parameters}", tags=tags)
    torch.library.impl(f"kvferry::{name}", "default", run)
    torch.library.register_fake(f"kvferry::{name}", shape_only)


def _no_result(*_: Any) -> None:
    return None


_define(
    f"hot_fetch({_ARRAYS}, SymInt layer, Tensor indices, {_BATCH}) -> Tensor",
    _fetch,
    _shape_of_fetch,
)
_define(f"hot_write({_ARRAYS}, SymInt layer, Tensor[] rows, {_BATCH}) -> ()", _write, _no_result)
_define(
    f"hot_invalidate_seat({_ARRAYS}, SymInt seat, SymInt start) -> ()", _invalidate_seat, _no_result
)
_define(
    f"hot_invalidate_seats({_ARRAYS}, Tensor seats, Tensor? starts) -> ()",
    _invalidate_seats,
    _no_result,
)
