"""Times GPU calls as an engine makes them: in a CUDA graph, with a cold L2 cache."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

from .. import _baselines

_MAX_CALLS = 32
_POOL_BYTES = 2 << 30
_FLUSH_BYTES = 1 << 30  # It takes long enough for the replay to be queued before it ends.
REPLAYS = 7


def _read(array: Any, resident: bool, streaming: bool, overlap: bool) -> None:
    stream = torch.cuda.current_stream().cuda_stream
    _baselines.read_floor(array.data_ptr(), array.nbytes, stream, resident, streaming, overlap)


@contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it holds the garbage back, since a collection takes too long."""
    gc.disable()
    graph.capture_begin()
    try:
        yield
    finally:
        gc.enable()
        graph.capture_end()


class GraphTimer:
    """Owns the memory for inputs, and times a graph of one call per input."""

    def __init__(self) -> None:
        self._pool = torch.empty(_POOL_BYTES, dtype=torch.uint8, device="cuda")
        self._flush = torch.ones(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        self._stream = torch.cuda.Stream()
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def inputs(self, rows: int, width: int, dtype: Any = torch.float32) -> Any:
        """An uninitialised [calls, rows, width] tensor. It reuses the previous result's memory."""
        size = rows * width * dtype.itemsize
        calls = min(_MAX_CALLS, _POOL_BYTES // size)
        return self._pool[: calls * size].view(dtype).view(calls, rows, width)

    def seconds(
        self,
        call: Callable[[Any], object],
        inputs: Sequence[Any],
        prepare: Callable[[int], object] = int,
    ) -> float:
        """The time per call in the median replay. `prepare` runs before each replay."""
        graph, (start, stop), times = torch.cuda.CUDAGraph(), self._events, []
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call(inputs[0])  # Other libraries need a warm-up call before a capture.
            with _capturing(graph):
                for each in inputs:
                    call(each)
            for replay in range(REPLAYS):
                prepare(replay)
                _read(self._flush, resident=False, streaming=False, overlap=False)
                start.record()
                graph.replay()
                stop.record()
                stop.synchronize()
                times.append(start.elapsed_time(stop) / 1e3)
        return float(median(times)) / len(inputs)

    def floor_seconds(self, inputs: Sequence[Any]) -> float:
        """The time per input of the fastest kernel that only reads it."""
        return min(
            self.seconds(
                partial(_read, resident=resident, streaming=streaming, overlap=True), inputs
            )
            for resident, streaming in product((False, True), repeat=2)
        )
