"""The `latency` suite: the last layer, one block, detecting a killed peer, and idle CPU use."""

import os
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import median

from .._cache import Span
from .._cli.cluster import Cluster, RankWorker, Scenario
from .._cli.processes import call_all
from .._cli.rank import SyntheticRank
from .._copy import copy
from .._errors import Error, PeerLost
from .._libraries import packaged_nixl
from .local import elected_sources
from .results import BenchSetup, Result, ShowProgress, Table, Tables
from .transfers import timed

_BLOCK_CASES = (("minimax-m3", "dep2", "tep2"), ("llama-3-70b", "tp4", "tp8"))
_IDLE_SECONDS = 2


class LatencyWorker(RankWorker):
    """Its methods return times on the monotonic clock, which all processes share."""

    @cached_property
    def scratch(self) -> tuple[Span, Span]:
        tiny = replace(self.geometry, tokens=1)
        return SyntheticRank(tiny, "cuda").span, SyntheticRank(tiny, "cuda").span

    def prefill(
        self, key: str, layers: int, start: float, layer_seconds: float, kernels: bool = False
    ) -> float:
        """Marks `layers` layers ready, one by one. Returns the time when the last one began.

        With `kernels`, a tiny kernel precedes each `ready`, so that the stream is busy and the GPU
        has to switch to this process.
        """
        self.sent = self.agent.send(key, self.span, ready=False)
        for layer in range(layers):
            time.sleep(max(0, start + (layer + 1) * layer_seconds - time.monotonic()))
            last = time.monotonic()
            if kernels:
                copy(*self.scratch)
            self.sent.ready(layers=layer)
        return last

    def receive_until(self, key: str, sources: list[str], lost: bool) -> float:
        handle = self.agent.receive(key, self.span, sources)
        try:
            handle.wait()
        except PeerLost:
            if not lost:
                raise
        ended = time.monotonic()
        if lost and handle.error is None:
            raise Error("a receive from a killed peer has succeeded")
        return ended

    def idle(self) -> float:
        time.sleep(0.1)
        start = time.process_time()
        time.sleep(_IDLE_SECONDS)
        return time.process_time() - start


def _last_layer(cluster: Cluster, setup: BenchSetup, path: str) -> Iterator[Result]:
    whole, stats = timed(cluster, setup, path)
    layers = setup.scenario.model.layers
    pace = max(1e-3, 2 * whole / layers)
    for kernels in (False, True)[: 1 + (setup.device == "cuda")]:
        delays = []
        cluster.clear()
        for number in range(15):
            key = f"by layer {kernels} {number}"
            cluster.decode[0].start("receive_until", key, cluster.addresses, False)
            begun = call_all(
                cluster.prefill, "prefill", key, layers, time.monotonic(), pace, kernels
            )
            delays.append(cluster.decode[0].finish() - max(begun))
            call_all(cluster.prefill, "await_send")
        cluster.check()
        yield Result(
            f"{setup.scenario.name}, {path}" + (", behind a kernel" if kernels else ""),
            stats.bytes // layers,
            median(delays),
            "two layers and 300 µs",
            2 * whole / layers + 300e-6,
        )


def _killed(cluster: Cluster, scenario: Scenario, name: str) -> Result:
    """Kills the senders after half the layers, while they run no kernel, and times the error."""
    cluster.decode[0].start("receive_until", "killed", cluster.addresses, True)
    call_all(cluster.prefill, "prefill", "killed", scenario.model.layers // 2 or 1, 0, 0)
    time.sleep(0.5)
    start = time.monotonic()
    for rank in cluster.prefill:
        os.kill(rank.pid, signal.SIGKILL)
    return Result(name, scenario.bytes, cluster.decode[0].finish() - start)


def latency_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    tables: Tables = {"last layer": [], "idle": [], "killed peer": []}
    scenario = setup.scenario
    routes = [*((path, "auto") for path in setup.paths), ("staged", "tcp")]
    routes += [("staged", "nixl")] * bool(packaged_nixl())
    for path, transport in routes:
        name = f"{path}, {transport}"
        progress(f"latency: {name}")
        with Cluster(
            scenario.sources, scenario.destinations[:1], setup.device, LatencyWorker
        ) as cluster:
            cluster.fill()
            if transport == "auto":
                tables["last layer"] += _last_layer(cluster, setup, path)
            else:
                cluster.open(path=path, transport=transport, arena_bytes=setup.arena_bytes)
                cluster.transfer()
            busiest = max(call_all(cluster.prefill + cluster.decode, "idle"))
            share = {"% of a core": 100 * busiest / _IDLE_SECONDS}
            tables["idle"].append(Result(name, 0, busiest, details=dict(share)))
            if scenario.model.layers > 1:
                tables["killed peer"].append(_killed(cluster, scenario, name))
    yield from tables.items()
    yield "one block", list(_blocks(setup, progress))


def _blocks(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    for device in dict.fromkeys((setup.device, "cpu")):
        for long in setup.scenarios(*_BLOCK_CASES):
            scenario = replace(long, tokens=long.destinations[0].block_tokens)
            memory = "GPU" if device == "cuda" else "host"
            progress(f"latency: one block of {scenario.name}, {memory} memory")
            with Cluster(elected_sources(scenario), scenario.destinations[:1], device) as cluster:
                cluster.fill()
                for path in replace(setup, device=device).paths:
                    seconds, stats = timed(cluster, setup, path)
                    yield Result(f"{scenario.name}, {path}, {memory}", stats.bytes, seconds)
