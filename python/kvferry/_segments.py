"""`copy_segments` and `Buffers`: copy byte ranges that are given by address."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _core, _frameworks
from ._handle import Stats
from ._policy import CopyPolicy, native_policy


class Buffers:
    """The memory that segments may lie in: DLPack arrays without gaps. Keeps the arrays alive."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        single = hasattr(arrays, "__dlpack__")
        listed = [arrays] if single else _checks.items(arrays, "buffers", "a list of arrays")
        imported = [_frameworks.import_array(a, f"buffer {i}") for i, a in enumerate(listed)]
        self._native = _core.Buffers(imported)
        gpus = (
            (a, own.gpu) for a, own in zip(listed, imported, strict=True) if own.gpu is not None
        )
        self._current_stream = _frameworks.current_stream_of(*next(gpus, (None, None)))


def _numbers(values: Any, name: str) -> NDArray[np.uint64]:
    return _frameworks.import_integers(values, name, "integers").view(np.uint64)


def copy_segments(
    sources: Any,
    destinations: Any,
    sizes: Any,
    *,
    buffers: Buffers | Iterable[Any],
    stream: Any = None,
    policy: CopyPolicy | None = None,
    non_blocking: bool = False,
) -> Stats:
    """Copies `sizes[i]` bytes from address `sources[i]` to address `destinations[i]`.

    Raises before a byte moves if a segment is not within one of `buffers`. Segments move in any
    order, so no segment may write what another reads or writes. Ordering on `stream` and completion
    are as for `copy`.
    """
    known = buffers if isinstance(buffers, Buffers) else Buffers(buffers)
    stats = _core.copy_segments(
        _numbers(sources, "sources"),
        _numbers(destinations, "destinations"),
        _numbers(sizes, "sizes"),
        known._native,
        _frameworks.stream_handle(stream, known._current_stream),
        native_policy(policy),
        _checks.instance(non_blocking, bool, "non_blocking"),
    )
    return Stats(*stats)
