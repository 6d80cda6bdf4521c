"""Scattered copies between a pinned pool and a GPU, for the host suite."""

import numpy as np
from numpy.typing import NDArray

from .. import _baselines
from .._errors import Error
from .._handle import Stats
from .._policy import CopyPolicy
from .._segments import Buffers, copy_segments
from .timing import TimedCall, noise_buffer

_POOL_BYTES = 2 << 30
_MOVED_BYTES = 256 << 20


class HostAndGpuMemory:
    """A pinned pool, a GPU buffer, and a stream for copies between them."""

    def __init__(self) -> None:
        self.pool = noise_buffer(_POOL_BYTES, "pinned")
        self.device = noise_buffer(_MOVED_BYTES, "cuda")
        self.stream = _baselines.own_stream()
        self.buffers = Buffers(
            buffer.array(0, "uint8", 1, (size,), (1,))
            for buffer, size in ((self.pool, _POOL_BYTES), (self.device, _MOVED_BYTES))
        )

    def seconds(self, work: TimedCall, calls: int) -> float:
        """The mean time of `calls` back-to-back calls, measured with CUDA events."""
        work()
        return _baselines.gpu_seconds(lambda: [work() for _ in range(calls)], self.stream) / calls


class Fragments:
    """Fragments of one size, at random offsets in the pool and consecutive on the GPU."""

    def __init__(self, memory: HostAndGpuMemory, size: int, to_gpu: bool) -> None:
        self.memory, self.size, self.count = memory, size, _MOVED_BYTES // size
        random = np.random.default_rng([size, to_gpu])
        self._offsets = random.choice(_POOL_BYTES // size, self.count, replace=False) * size
        host = (self._offsets + memory.pool.address).astype(np.uint64)
        gpu = (np.arange(self.count) * size + memory.device.address).astype(np.uint64)
        self.sources: NDArray[np.uint64] = host if to_gpu else gpu
        self.destinations: NDArray[np.uint64] = gpu if to_gpu else host
        self._sizes = np.full(self.count, size, np.uint64)

    def copy(self, policy: CopyPolicy | None = None, wait: bool = False) -> Stats:
        return copy_segments(
            self.sources,
            self.destinations,
            self._sizes,
            buffers=self.memory.buffers,
            stream=self.memory.stream,
            policy=policy,
            non_blocking=not wait,
        )

    def check(self) -> None:
        """Compares three fragments on both sides. Call it after the first copy."""
        host, gpu = np.empty((2, self.size), np.uint8)
        for index in {0, self.count // 2, self.count - 1}:
            self.memory.pool.read(int(self._offsets[index]), host)
            self.memory.device.read(index * self.size, gpu)
            if not np.array_equal(host, gpu):
                raise Error(f"fragment {index} of {self.size} B has wrong bytes")
