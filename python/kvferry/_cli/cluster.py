"""Prefill and decode ranks, each in its own process with its own agent."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from .._agent import Agent
from .._errors import InvalidArgument
from .._handle import Handle, Stats
from .._models import Model
from .geometry import RankGeometry, ranks_of
from .layouts import ParallelLayout
from .processes import RemoteObject, call_all, stop_all
from .rank import SyntheticRank

MAX_PROCESSES = 64


@dataclass(frozen=True)
class Scenario:
    """One request, and the parallel layouts that it moves between."""

    model: Model
    prefill: ParallelLayout
    decode: ParallelLayout
    tokens: int

    @property
    def sources(self) -> list[RankGeometry]:
        return ranks_of("prefill", self.model, self.prefill, self.tokens)

    @property
    def destinations(self) -> list[RankGeometry]:
        return ranks_of("decode", self.model, self.decode, self.tokens)

    @property
    def bytes(self) -> int:
        """The bytes that the first decode rank receives."""
        return SyntheticRank(self.destinations[0], None).span.bytes

    @property
    def name(self) -> str:
        return f"{self.model.name} {self.prefill.text} → {self.decode.text}"


def free_host_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) << 10


def require_host_memory(ranks: list[RankGeometry], device: str) -> None:
    """Refuses caches that exceed free host memory.

    A GPU allocation that is too large fails, but Linux overcommits and then kills a process.
    """
    needed = sum(rank.size for rank in ranks)
    if device == "cpu" and needed > free_host_bytes():
        raise InvalidArgument(
            f"the caches need {needed / 2**30:.1f} GiB, "
            f"and {free_host_bytes() / 2**30:.1f} GiB are free; use fewer --tokens"
        )


class RankWorker(SyntheticRank):
    """A synthetic rank and its agent. `Cluster` calls its methods by name from the parent."""

    agent: Agent
    sent: Handle

    def open(self, options: dict[str, Any]) -> str:
        if hasattr(self, "agent"):
            self.agent.close()
        self.agent = Agent(**options)
        return self.agent.address

    def send(self, key: str) -> None:
        self.sent = self.agent.send(key, self.span)

    def await_send(self) -> Stats:
        self.sent.wait()
        return self.sent.stats

    def receive(self, key: str, sources: list[str], receivers: int) -> tuple[float, Stats]:
        start = time.perf_counter()
        handle = self.agent.receive(key, self.span, sources, receivers=receivers)
        handle.wait()
        return time.perf_counter() - start, handle.stats

    def arena_bytes(self) -> int:
        return self.agent.stats.arena_bytes


class Cluster:
    """Starts a process for each rank, and drives transfers between them."""

    def __init__(
        self,
        sources: list[RankGeometry],
        destinations: list[RankGeometry],
        device: str,
        worker: type[RankWorker] = RankWorker,
    ) -> None:
        processes = len(sources) + len(destinations)
        if processes > MAX_PROCESSES:
            raise InvalidArgument(
                f"the layouts need {processes} processes; the limit is {MAX_PROCESSES}"
            )
        require_host_memory(sources + destinations, device)
        self.prefill = [RemoteObject(rank.name, worker, rank, device) for rank in sources]
        self.decode = [RemoteObject(rank.name, worker, rank, device) for rank in destinations]
        self.addresses: list[str] = []
        self._keys = (f"request-{number}" for number in count())

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        stop_all(self.decode + self.prefill, timeout=0 if failure else 10)

    def fill(self) -> None:
        call_all(self.prefill, "fill")

    def open(self, **options: Any) -> None:
        """Gives every rank a new agent."""
        self.addresses = call_all(self.prefill + self.decode, "open", options)[: len(self.prefill)]

    def clear(self) -> None:
        call_all(self.decode, "clear")

    def check(self) -> None:
        call_all(self.decode, "check")

    def transfer(self) -> list[tuple[float, Stats]]:
        """Moves the request to one decode rank at a time; each is timed from receive to done."""
        key = next(self._keys)
        call_all(self.prefill, "send", key)
        results = [
            rank.call("receive", key, self.addresses, len(self.decode)) for rank in self.decode
        ]
        call_all(self.prefill, "await_send")
        return results
