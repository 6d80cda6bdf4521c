"""A staged transfer on NIXL, against NIXL by itself."""

import time
from collections.abc import Iterator
from statistics import median

from ... import _core
from ..._agent import packaged_nixl
from ..cluster import Cluster, Worker
from ..geometry import Geometry
from ..rank import Rank
from .local import elected_sources
from .results import Result, Setup, Step
from .timing import noise_buffer
from .transfers import timed


class NixlWorker(Worker):
    def expose(self, serves: bool, size: int, device: str) -> tuple[bytes, int, int]:
        self.wire = _core.NixlWire(packaged_nixl(), serves)
        self.flat = noise_buffer(size, device)
        self.wire.expose(self.flat)
        self.wire.expose(self.buffer)
        return self.wire.metadata(), self.flat.address, self.buffer.address

    def meet(self, metadata: bytes) -> None:
        self.wire.meet(metadata)

    def read_contiguous(self, address: int, size: int, chunk_bytes: int) -> float:
        start = time.perf_counter()
        self.wire.read_contiguous(self.flat, address, size, chunk_bytes)
        return time.perf_counter() - start

    def read_fragments(self, source: Geometry, address: int) -> tuple[float, int]:
        peer = Rank(source, None)
        count = self.wire.list_fragments(peer.span._native, self.span._native, peer.buffer, address)
        start = time.perf_counter()
        self.wire.read_fragments(self.buffer)
        return time.perf_counter() - start, count


def _results(source: Geometry, setup: Setup, device: str, step: Step) -> Iterator[Result]:
    destination = setup.move.destinations[0]
    size = setup.move.bytes
    memory = "GPU" if device == "cuda" else "host"
    with Cluster([source], [destination], device, NixlWorker) as cluster:
        step(f"nixl: {memory} memory")
        cluster.fill()
        seconds, stats = timed(cluster, setup, "staged", "nixl")
        reader = cluster.decode[0]
        metadata, flat, cache = cluster.prefill[0].call("expose", True, size, device)
        reader.call("expose", False, size, device)
        reader.call("meet", metadata)
        contiguous = min(
            median([reader.call("read_contiguous", flat, size, chunk) for _ in range(6)][1:])
            for chunk in (4 << 20, size)
        )

        def result(name: str, taken: float, descriptors: int) -> Result:
            details = {"descriptors": descriptors}
            return Result(f"{name}, {memory}", size, taken, "contiguous NIXL", contiguous, details)

        yield result("kvferry, staged", seconds, stats.chunks)
        step(f"nixl: {memory} memory, a descriptor for each fragment")
        cluster.clear()
        yield result(
            "a descriptor for each fragment", *reader.call("read_fragments", source, cache)
        )
        cluster.check()


def nixl_suite(setup: Setup, step: Step) -> Iterator[Result]:
    sources = elected_sources(setup.move)
    if not packaged_nixl() or len(sources) != 1:
        step("nixl: left out; it needs kvferry[nixl], and a decode rank that has just one source")
        return
    for device in dict.fromkeys((setup.device, "cpu")):
        yield from _results(sources[0], setup, device, step)
