"""Gets arrays, block tables and streams from array frameworks, without importing any."""

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _core
from ._errors import InvalidArgument

CurrentStream = Callable[[], int]
Allocator = Callable[[Any, int, int, int, int | None], Any]

_DLPACK_CUDA = 2
_DEFAULT_STREAM = 1  # cudaStreamLegacy


def import_array(array: Any, name: str) -> _core.Array:
    if isinstance(array, _core.Array):
        return array
    if not hasattr(array, "__dlpack__"):
        raise _checks.invalid_value(name, array, "an array that has __dlpack__")
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        return _core.import_array(array)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {_export_failure(array) or error}") from None


def borrow_array(array: Any, name: str) -> _core.Array:
    """Imports an array for one call, without synchronising a stream or breaking a capture.

    The caller orders its own work on the stream. The bindings call this function by name.
    """
    if isinstance(array, list | tuple) and name not in ("scores", "out", "rows"):
        with suppress(ValueError):
            return import_array(np.asarray(array, None if array else np.int64), name)
    if isinstance(array, int | np.integer) and name in ("lengths", "seats", "start"):
        raise _checks.invalid_value(name, array, "a vector, with one for each request")
    with suppress(Exception):  # On failure, import_array below reports the cause.
        if array.__dlpack_device__()[0] == _DLPACK_CUDA:
            return _core.import_array(array.__dlpack__(stream=-1))
    return import_array(array, name)


def empty_indices(like: Any, gpu: int, rows: int, columns: int, stream: int | None) -> Any:
    """An int32 matrix of the framework and device of `like`, which `stream` may write.

    `gpu` is the index of that device, or -1 for the CPU.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        if stream is None or gpu < 0:
            return like.new_empty((rows, columns), dtype=torch.int32)
        own = torch.cuda.ExternalStream(stream, like.device) if stream else None
        with torch.cuda.stream(own or torch.cuda.default_stream(like.device)):
            return like.new_empty((rows, columns), dtype=torch.int32)
    if isinstance(like, np.ndarray | list | tuple):
        return np.empty((rows, columns), np.int32)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(like, cupy.ndarray):
        with like.device, nullcontext() if stream is None else cupy.cuda.ExternalStream(stream):
            return cupy.empty((rows, columns), np.int32)
    raise InvalidArgument(
        f"the input is a {type(like).__name__}; pass out=, since kvferry can make a result only "
        "for NumPy, PyTorch and CuPy"
    )


@cache
def tensor_allocator(torch: Any) -> Allocator:
    """Returns a faster `empty_indices` for PyTorch tensors.

    Where possible it uses the allocator of compiled graphs, because PyTorch's public call takes as
    long as the rest of a top-k call.
    """
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    quick = getattr(guards, "_empty_strided_cuda", None)
    current, int32 = getattr(torch._C, "_cuda_getDevice", None), torch.int32
    if quick is None or current is None:
        return empty_indices

    def allocate(like: Any, gpu: int, rows: int, columns: int, stream: int | None) -> Any:
        if stream is None and gpu >= 0 and gpu == current():
            return quick((rows, columns), (columns, 1), int32)
        return empty_indices(like, gpu, rows, columns, stream)

    return allocate


def is_tracing(torch: Any) -> bool:
    """Whether a compiler or a tracer is recording PyTorch's operators."""
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack())


def lists_as_tensors(torch: Any, *values: Any) -> list[Any]:
    """For the arguments of an operator, which takes no list in place of a tensor."""
    return [torch.tensor(each) if isinstance(each, list | tuple) else each for each in values]


def _export_failure(array: Any) -> str | None:
    try:
        array.__dlpack__()
    except Exception as error:  # Each framework raises its own type of error.
        return f"it cannot be exported through DLPack: {error}"
    return None


def _on_host(values: Any) -> Any:
    if isinstance(values, np.ndarray) or not hasattr(values, "tolist"):
        return values
    with suppress(Exception):  # Each framework raises its own error for an array on a GPU.
        return np.from_dlpack(values)
    return values.tolist()


def import_integers(values: Any, name: str, what: str) -> NDArray[np.int64]:
    try:
        array = np.asarray(_on_host(values))
    except (TypeError, ValueError, MemoryError, NotImplementedError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size > 0):
        raise _checks.invalid_value(name, values, f"a flat list or array of {what}")
    return np.ascontiguousarray(
        array.view(np.int64) if array.dtype == np.uint64 else array, np.int64
    )


def import_table(blocks: Any, name: str) -> NDArray[np.int64]:
    return import_integers(blocks, name, "integer block ids")


def no_stream() -> int:
    """The `CurrentStream` of host memory, which has no stream."""
    return 0


def current_stream_of(array: object, gpu: int | None) -> CurrentStream:
    """Returns a function that gives the current stream of the array's framework."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if gpu is not None and torch is not None and isinstance(array, torch.Tensor):
        # PyTorch's public call takes several microseconds, so prefer the private one.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if raw is not None:
            return lambda: int(raw(gpu))
        return lambda: int(torch.cuda.current_stream(gpu).cuda_stream)
    if gpu is not None and cupy is not None and isinstance(array, cupy.ndarray):
        return lambda: int(cupy.cuda.get_current_stream(gpu).ptr)
    return no_stream if gpu is None else int


def current_gpu_and_stream() -> tuple[int, int]:
    """PyTorch's or CuPy's current GPU and stream, or (0, 0) if neither is in use."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
    if cupy is not None and _core.gpu_count():
        return cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr
    return 0, 0


def stream_handle(stream: Any, current: CurrentStream) -> int:
    if stream is None:
        return current()
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if hasattr(handle, "__cuda_stream__"):
        handle = handle.__cuda_stream__()[1]
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise _checks.invalid_value("stream", stream, "a CUDA stream, or its handle as an integer")
    if handle == 0 and current is no_stream and _core.gpu_count():
        return _DEFAULT_STREAM  # For host memory, 0 would mean that nothing is to be waited for.
    return handle
