"""Copies between host and GPU, by fragment size. Its shapes are its own, whatever the model."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median

import numpy as np
from numpy.typing import NDArray

from ... import _core
from ..._errors import Error
from ..._handle import Stats
from ..._policy import CopyPolicy
from ..._segments import Buffers, copy_segments
from .. import output
from .results import Result, Setup, Step, Tables
from .timing import Work, noise_buffer, wall_seconds

_POOL_BYTES = 2 << 30
_MOVED_BYTES = 256 << 20
_SIZES = (256, 656, *(kib << 10 for kib in (1, 4, 16, 32, 64, 128, 256, 1024, 4096, 16384, 65536)))
# Copy engines take microseconds for each fragment, so they are timed on no more than this many.
_MOST_FOR_DMA = 4096
# DMA takes no SM from the model, so it is worth this much of the kernel's speed.
_DMA_IS_ENOUGH = 0.97


class Link:
    """A pinned pool and a GPU buffer, and a stream between them."""

    def __init__(self) -> None:
        self.pool = noise_buffer(_POOL_BYTES, "pinned")
        self.device = noise_buffer(_MOVED_BYTES, "cuda")
        self.stream = _core.own_stream()
        self.buffers = Buffers(
            buffer.array(0, "uint8", 1, (size,), (1,))
            for buffer, size in ((self.pool, _POOL_BYTES), (self.device, _MOVED_BYTES))
        )

    def seconds(self, work: Work, calls: int) -> float:
        """A call among others back to back, by CUDA events."""
        work()
        return _core.gpu_seconds(lambda: [work() for _ in range(calls)], self.stream) / calls


class Fragments:
    """Random places in the pool, and consecutive ones on the GPU."""

    def __init__(self, link: Link, size: int, to_gpu: bool) -> None:
        self.link, self.size, self.count = link, size, _MOVED_BYTES // size
        random = np.random.default_rng([size, to_gpu])
        self._offsets = random.choice(_POOL_BYTES // size, self.count, replace=False) * size
        host = (self._offsets + link.pool.address).astype(np.uint64)
        gpu = (np.arange(self.count) * size + link.device.address).astype(np.uint64)
        self.sources: NDArray[np.uint64] = host if to_gpu else gpu
        self.destinations: NDArray[np.uint64] = gpu if to_gpu else host
        self._sizes = np.full(self.count, size, np.uint64)

    def copy(self, policy: CopyPolicy | None = None, wait: bool = False) -> Stats:
        return copy_segments(
            self.sources,
            self.destinations,
            self._sizes,
            buffers=self.link.buffers,
            stream=self.link.stream,
            policy=policy,
            non_blocking=not wait,
        )

    def check(self) -> None:
        """Spot checks, after one copy onto other bytes."""
        host, gpu = np.empty((2, self.size), np.uint8)
        for index in {0, self.count // 2, self.count - 1}:
            self.link.pool.read(int(self._offsets[index]), host)
            self.link.device.read(index * self.size, gpu)
            if not np.array_equal(host, gpu):
                raise Error(f"fragment {index} of {self.size} B has wrong bytes")


def _measure(fragments: Fragments) -> Result:
    link, count = fragments.link, fragments.count
    stats = fragments.copy(wait=True)
    fragments.check()
    plain = _core.HostFragments(
        fragments.sources, fragments.destinations, fragments.size, link.stream
    )
    few = min(count, _MOST_FOR_DMA)
    timers: dict[str, Callable[[], float]] = {
        "own": partial(link.seconds, fragments.copy, 4),
        "our kernel": partial(
            link.seconds, partial(fragments.copy, CopyPolicy(method="kernel")), 4
        ),
        "gather kernel": partial(link.seconds, plain.kernel, 4),
        "batch": lambda: link.seconds(partial(plain.batch, few), 4) * count / few,
        "a call each": lambda: link.seconds(partial(plain.one_call_each, few), 1) * count / few,
        "alone": partial(wall_seconds, partial(fragments.copy, wait=True), "cuda"),
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(3)]
    times = {name: median(each[name] for each in rounds) for name in timers}
    own = times.pop("own")
    best = min(("gather kernel", "batch", "a call each"), key=times.__getitem__)
    speeds = {f"{name} GB/s": stats.bytes / seconds / 1e9 for name, seconds in times.items()}
    details: dict[str, float | str] = {"method": stats.method, **speeds}
    return Result(output.size(fragments.size), stats.bytes, own, best, times[best], details)


def _crossover(results: list[Result]) -> int:
    """The size from which DMA is always enough."""
    found = 2 * _SIZES[-1]
    for size, result in zip(reversed(_SIZES), reversed(results), strict=True):
        dma, kernel = (float(result.details[f"{name} GB/s"]) for name in ("batch", "our kernel"))
        if dma < _DMA_IS_ENOUGH * kernel:
            break
        found = size
    return found


def _policy(tables: Tables) -> Iterator[Result]:
    for name, results in zip(
        ("dma_bytes_to_gpu", "dma_bytes_to_host"), tables.values(), strict=True
    ):
        size = _crossover(results)
        batch = float(results[_SIZES.index(min(size, _SIZES[-1]))].details["batch GB/s"])
        details: dict[str, int | float | str] = {"default bytes": getattr(CopyPolicy(), name)}
        yield Result(f"{name}={size}", size, size / batch / 1e9, details=details)


def host_tables(setup: Setup, step: Step) -> Tables:
    if setup.device != "cuda":
        step("host: left out; it needs a GPU")
        return {}
    link = Link()
    tables: Tables = {}
    for name, to_gpu in (("host to GPU", True), ("host from GPU", False)):
        step(name)
        tables[name] = [_measure(Fragments(link, size, to_gpu)) for size in _SIZES]
    tables["host policy for this machine"] = list(_policy(tables))
    if find_spec("torch") is None:
        step("host: matrix products are left out; they need torch")
        return tables
    from .beside import beside_products

    step("host: beside matrix products")
    tables["host beside matrix products"] = list(beside_products(Fragments(link, 1 << 20, True)))
    return tables
