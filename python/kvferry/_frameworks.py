"""What kvferry takes from array frameworks, none of which it imports: arrays, tables, streams."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _core
from ._errors import InvalidArgument

CurrentStream = Callable[[], int]


def import_array(array: Any, name: str) -> _core.Array:
    if isinstance(array, _core.Array):
        return array
    if not hasattr(array, "__dlpack__"):
        raise _checks.wrong(name, array, "an array that has __dlpack__")
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        return _core.import_array(array)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {_export_failure(array) or error}") from None


def _export_failure(array: Any) -> str | None:
    try:
        array.__dlpack__()
    except Exception as error:  # Each framework has its own.
        return f"it cannot be exported through DLPack: {error}"
    return None


def import_table(blocks: Any, name: str) -> NDArray[np.int64]:
    try:
        # tolist also fetches a table that is on a GPU.
        foreign = hasattr(blocks, "tolist") and not isinstance(blocks, np.ndarray)
        table = np.asarray(blocks.tolist() if foreign else blocks)
    except (TypeError, ValueError, MemoryError, NotImplementedError):
        table = np.asarray(None)
    if table.ndim != 1 or (table.dtype.kind not in "iu" and table.size > 0):
        raise _checks.wrong(name, blocks, "a flat list or array of integer block ids")
    return np.ascontiguousarray(table, np.int64)


def current_stream_of(array: object, gpu: int | None) -> CurrentStream:
    """Returns what finds the current stream of the array's framework."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if gpu is not None and torch is not None and isinstance(array, torch.Tensor):
        # The public call takes several microseconds.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if raw is not None:
            return lambda: int(raw(gpu))
        return lambda: int(torch.cuda.current_stream(gpu).cuda_stream)
    if gpu is not None and cupy is not None and isinstance(array, cupy.ndarray):
        return lambda: int(cupy.cuda.get_current_stream(gpu).ptr)
    return lambda: 0


def stream_handle(stream: Any, current: CurrentStream) -> int:
    if stream is None:
        return current()
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if hasattr(handle, "__cuda_stream__"):
        handle = handle.__cuda_stream__()[1]
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise _checks.wrong("stream", stream, "a CUDA stream, or its handle as an integer")
    return handle
