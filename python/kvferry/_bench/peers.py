"""Runs the baselines that need two processes: a plain TCP stream, and other designs on UCX."""

import socket
import time
from statistics import median

import numpy as np

from .. import _baselines
from .._cli.cluster import Cluster, RankWorker
from .._cli.geometry import RankGeometry
from .._cli.rank import SyntheticRank
from .._libraries import packaged_ucx
from .timing import noise_buffer

_CALL_BYTES = (128 << 10, 1 << 20, 16 << 20)


class BaselineWorker(RankWorker):
    """A rank that can also move its bytes without an agent."""

    def listen(self, size: int) -> int:
        self.contiguous = np.ones(size, np.uint8).data
        self.listener = socket.create_server(("127.0.0.1", 0))
        return int(self.listener.getsockname()[1])

    def serve_stream(self, call_bytes: int, rounds: int) -> None:
        with self.listener.accept()[0] as stream:
            for _ in range(rounds):
                stream.recv(1)
                for start in range(0, len(self.contiguous), call_bytes):
                    stream.sendall(self.contiguous[start : start + call_bytes])

    def fetch_stream(self, port: int, size: int, call_bytes: int, rounds: int) -> list[float]:
        target, times = np.ones(size, np.uint8).data, []
        with socket.create_connection(("127.0.0.1", port)) as stream:
            for _ in range(rounds):
                start = time.perf_counter()
                stream.sendall(b"!")
                for at in range(0, size, call_bytes):
                    part = target[at : at + call_bytes]
                    if stream.recv_into(part, 0, socket.MSG_WAITALL) != len(part):
                        raise ConnectionError("the baseline's stream has ended early")
                times.append(time.perf_counter() - start)
        return times

    def open_ucx(self, size: int, device: str, peer: RankGeometry) -> bytes:
        self.wire = _baselines.UcxWire(packaged_ucx())
        self.flat = noise_buffer(size, device)
        self.peer = SyntheticRank(peer, None)
        return self.wire.address

    def connect(self, address: bytes) -> None:
        self.wire.connect(address)

    def serve(self, design: str) -> None:
        own, peer = self.span._native, self.peer.span._native
        if design == "listed":
            self.wire.serve_listed(self.flat, own, peer)
        else:
            self.wire.serve_fragments(self.buffer, own, peer, self.peer.buffer)

    def fetch(self, design: str) -> tuple[float, int]:
        """Returns the time, and for the "fragments" design the number of fragments."""
        own, peer, fragments = self.span._native, self.peer.span._native, 0
        start = time.perf_counter()
        if design == "listed":
            self.wire.fetch_listed(self.flat, peer, own)
        else:
            fragments = self.wire.fetch_fragments(self.buffer)
        return time.perf_counter() - start, fragments


def plain_stream_seconds(cluster: Cluster, size: int) -> float:
    """The time for contiguous host memory on one unencrypted TCP connection, at its best."""
    sender, receiver, rounds = cluster.prefill[0], cluster.decode[0], 4
    port, medians = sender.call("listen", size), []
    for call_bytes in _CALL_BYTES:
        sender.start("serve_stream", call_bytes, rounds)
        medians.append(median(receiver.call("fetch_stream", port, size, call_bytes, rounds)[1:]))
        sender.finish()
    return float(min(medians))


class UcxPair:
    """A bare UCX connection between a cluster's first prefill and first decode process."""

    def __init__(
        self,
        cluster: Cluster,
        source: RankGeometry,
        destination: RankGeometry,
        size: int,
        device: str,
    ) -> None:
        self._sender, self._receiver = cluster.prefill[0], cluster.decode[0]
        senders_address = self._sender.call("open_ucx", size, device, destination)
        self._sender.call("connect", self._receiver.call("open_ucx", size, device, source))
        self._receiver.call("connect", senders_address)

    def once(self, design: str) -> tuple[float, int]:
        self._sender.start("serve", design)
        result: tuple[float, int] = self._receiver.call("fetch", design)
        self._sender.finish()
        return result

    def seconds(self, design: str) -> float:
        return median([self.once(design)[0] for _ in range(6)][1:])
