"""The `nixl` suite: kvferry's staged transfer on NIXL, against NIXL alone."""

import os
import time
from collections.abc import Iterator
from statistics import median

from .. import _baselines, _core
from .._cli.cluster import Cluster, RankWorker
from .._cli.geometry import RankGeometry
from .._cli.processes import call_all
from .._cli.rank import SyntheticRank
from .._errors import Error
from .._libraries import packaged_nixl
from .local import elected_sources
from .results import BenchSetup, Result, ShowProgress
from .timing import noise_buffer
from .transfers import timed


class NixlWorker(RankWorker):
    def restrict_to_tcp(self) -> None:
        """Call it before any UCX starts. With a GPU present, NIXL also requires cuda_copy."""
        os.environ["UCX_TLS"] = "tcp,cuda_copy" if _core.gpu_count() else "tcp"

    def expose(self, serves: bool, size: int, device: str) -> tuple[bytes, int, int]:
        self.wire = _baselines.NixlWire(packaged_nixl(), serves)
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

    def read_fragments(self, source: RankGeometry, address: int) -> tuple[float, int]:
        """Times one read per fragment, without opening the peer's memory or listing them."""
        peer = SyntheticRank(source, None)
        self.wire.read_contiguous(self.buffer, address, 1, 1)
        self.clear()
        spans = (peer.span._native, self.span._native)
        count = self.wire.list_fragments(*spans, peer.buffer, address, self.buffer)
        start = time.perf_counter()
        self.wire.read_fragments()
        return time.perf_counter() - start, count


def _results(
    source: RankGeometry, setup: BenchSetup, device: str, tcp: bool, progress: ShowProgress
) -> Iterator[Result]:
    size = setup.scenario.bytes
    way = ("GPU" if device == "cuda" else "host") + (", TCP" if tcp else "")
    with Cluster([source], setup.scenario.destinations[:1], device, NixlWorker) as cluster:
        progress(f"nixl: {way}")
        if tcp:
            call_all(cluster.prefill + cluster.decode, "restrict_to_tcp")
        cluster.fill()
        seconds, stats = timed(cluster, setup, "staged", "nixl")
        if stats.lane != "nixl":
            raise Error(f"the transfer did not take NIXL: {stats.reason}")
        reader = cluster.decode[0]
        flat_device = "cpu" if tcp else device  # Host memory is faster over TCP.
        metadata, flat, cache = cluster.prefill[0].call("expose", True, size, flat_device)
        reader.call("expose", False, size, flat_device)
        reader.call("meet", metadata)
        contiguous = min(
            median([reader.call("read_contiguous", flat, size, chunk) for _ in range(6)][1:])
            for chunk in (4 << 20, size)
        )

        def result(name: str, taken: float, descriptors: int) -> Result:
            details: dict[str, int | float | str] = {"descriptors": descriptors}
            return Result(f"{way}: {name}", size, taken, "contiguous NIXL", contiguous, details)

        yield result("kvferry, staged", seconds, stats.chunks)
        if tcp and device == "cuda":
            return  # Each fragment would need a copy of its own to the host.
        progress(f"nixl: {way}, a descriptor for each fragment")
        yield result("a descriptor a fragment", *reader.call("read_fragments", source, cache))
        cluster.check()


def nixl_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    sources = elected_sources(setup.scenario)
    if not packaged_nixl() or len(sources) != 1:
        progress(
            "nixl: left out; it needs kvferry[nixl], and a decode rank that has just one source"
        )
        return
    for tcp in (True, False):
        for device in dict.fromkeys((setup.device, "cpu")):
            yield from _results(sources[0], setup, device, tcp, progress)
