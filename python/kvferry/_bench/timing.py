"""Timers, test buffers and the plain-copy baseline that all suites share."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from .. import _baselines

TimedCall = Callable[[], object]

_CALLS_IN_A_ROW = 10


def wall_seconds(work: TimedCall, device: str) -> float:
    """The time of one call, from an idle device until it is idle again."""
    start = time.perf_counter()
    work()
    if device == "cuda":
        _baselines.synchronize()
    return time.perf_counter() - start


def sustained_seconds(work: TimedCall, device: str) -> float:
    """On a GPU, the mean of back-to-back calls, by CUDA events. On the CPU, one call's time."""
    if device != "cuda":
        return wall_seconds(work, device)
    work()
    return (
        _baselines.gpu_seconds(lambda: [work() for _ in range(_CALLS_IN_A_ROW)], 0)
        / _CALLS_IN_A_ROW
    )


def medians(
    timer: Callable[[TimedCall, str], float], works: Sequence[TimedCall], device: str
) -> list[float]:
    """Each call's median time.

    The calls are interleaved, so that drift affects all alike. The first round is a warm-up.
    """
    rounds = [[timer(work, device) for work in works] for _ in range(16 if device == "cuda" else 6)]
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def noise_buffer(size: int, device: str) -> _baselines.Buffer:
    """A contiguous buffer of random non-zero bytes. `device` is "cpu", "cuda" or "pinned"."""
    pinned = device == "pinned"
    buffer = _baselines.Buffer.pinned(size) if pinned else _baselines.Buffer(size, device == "cuda")
    noise = np.random.default_rng(int(pinned)).integers(1, 256, min(size, 16 << 20), np.uint8)
    for offset in range(0, size, noise.size):
        buffer.write(offset, noise[: size - offset])
    return buffer


class PlainCopy:
    """One contiguous copy: cudaMemcpyAsync, or memcpy."""

    def __init__(self, size: int, device: str) -> None:
        self._device = device
        self._arguments = (noise_buffer(size, device), noise_buffer(size, device), size)

    def __call__(self) -> None:
        _baselines.plain_copy(*self._arguments)

    def on_all_threads(self) -> None:
        _baselines.threaded_memcpy(*self._arguments)

    def seconds(self) -> float:
        return medians(sustained_seconds, [self], self._device)[0]
