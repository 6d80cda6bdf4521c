"""Runs the baselines that need two processes."""

import time
from statistics import median
from typing import Any

from .. import _baselines
from .._agent import packaged_ucx
from .._cli.cluster import Cluster, RankWorker
from .._cli.geometry import RankGeometry
from .._cli.rank import SyntheticRank
from .timing import noise_buffer


class BaselineWorker(RankWorker):
    """A rank that can also move its bytes without an agent."""

    def open_wire(self, tcp_only: bool, size: int, device: str, peer: RankGeometry) -> str:
        self.wire = _baselines.Wire(tcp_only, packaged_ucx())
        self.flat = noise_buffer(size, device)
        self.peer = SyntheticRank(peer, None)
        return self.wire.address

    def connect(self, address: str) -> None:
        self.wire.connect(address)

    def serve(self, design: str, *arguments: int) -> None:
        own, peer = self.span._native, self.peer.span._native
        if design == "contiguous":
            self.wire.serve_contiguous(self.flat, *arguments)
        elif design == "listed":
            self.wire.serve_listed(self.flat, own, peer)
        else:
            self.wire.serve_fragments(self.buffer, own, peer, self.peer.buffer)

    def fetch(self, design: str, *arguments: int) -> tuple[float, int]:
        """Returns the time, and for the "fragments" design the number of fragments."""
        own, peer, fragments = self.span._native, self.peer.span._native, 0
        start = time.perf_counter()
        if design == "contiguous":
            self.wire.fetch_contiguous(self.flat, *arguments)
        elif design == "listed":
            self.wire.fetch_listed(self.flat, peer, own)
        else:
            fragments = self.wire.fetch_fragments(self.buffer)
        return time.perf_counter() - start, fragments


class BaselinePair:
    """A bare UCX connection between a cluster's first prefill and first decode process."""

    def __init__(
        self, cluster: Cluster, source: RankGeometry, destination: RankGeometry, *wire: Any
    ) -> None:
        self._sender, self._receiver = cluster.prefill[0], cluster.decode[0]
        address = self._sender.call("open_wire", *wire, destination)
        self._receiver.call("open_wire", *wire, source)
        self._receiver.call("connect", address)

    def once(self, design: str, *arguments: int) -> tuple[float, int]:
        self._sender.start("serve", design, *arguments)
        result: tuple[float, int] = self._receiver.call("fetch", design, *arguments)
        self._sender.finish()
        return result

    def seconds(self, design: str, *arguments: int) -> float:
        return median([self.once(design, *arguments)[0] for _ in range(6)][1:])
