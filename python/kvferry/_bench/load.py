"""The `load` suite: many requests at once, and many ranks at once."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np

from .._cli.cluster import Cluster, RankWorker, Scenario, free_host_bytes
from .._cli.layouts import parse_layout
from .._cli.processes import call_all
from .._completions import Completions
from .._models import PRESETS
from .results import BenchSetup, Result, ShowProgress, Table

_REQUESTS = 64
_SMALL_SAMPLES = 200
_SMALL_IN_A_ROUND = 50

Requests = dict[str, range]


class LoadWorker(RankWorker):
    def offer(self, requests: Requests) -> None:
        self.offers = [self.agent.send(key, self.part(tokens)) for key, tokens in requests.items()]

    def await_offers(self) -> None:
        for handle in self.offers:
            handle.wait()

    def receive_all(
        self, large: Requests, small: Requests, sources: list[str]
    ) -> tuple[float, list[float]]:
        """Returns the time for all `large` requests, and for each `small` one run meanwhile."""
        spans = {key: self.part(tokens) for key, tokens in (large | small).items()}
        completions, latencies, waiting = Completions(), [], list(small)
        start = time.perf_counter()
        for key in large:
            completions.add(self.agent.receive(key, spans[key], sources))
        while len(completions):
            if waiting:
                key, begun = waiting.pop(), time.perf_counter()
                self.agent.receive(key, spans[key], sources).wait()
                latencies.append(time.perf_counter() - begun)
            for _, handle in completions.collect(0 if waiting else None):
                handle.wait()
        seconds = time.perf_counter() - start
        for key in waiting:
            self.agent.decline(key, sources)
        return seconds, latencies

    def resource_usage(self) -> tuple[int, int, int]:
        """The agent's connections and arena bytes, and the process's anonymous resident bytes."""
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        stats = self.agent.stats
        return stats.connections, stats.arena_bytes, int(status["RssAnon"].split()[0]) << 10


def _at_once(cluster: Cluster, each: int, block: int, name: str, size: int) -> Result:
    numbers, stop = count(), _REQUESTS * each

    def run(large: list[range], small: int = 0) -> tuple[float, list[float]]:
        keys = {f"{name} {next(numbers)}": tokens for tokens in large}
        extra = {f"{name} {next(numbers)}": range(stop, stop + block) for _ in range(small)}
        call_all(cluster.prefill, "offer", keys | extra)
        result = cluster.decode[0].call("receive_all", keys, extra, cluster.addresses)
        call_all(cluster.prefill, "await_offers")
        return result  # type: ignore[no-any-return]

    parts = [range(start, start + each) for start in range(0, stop, each)]
    slow = min(run(parts)[0] for _ in range(2)) > 0.1
    rounds = [(run([range(stop)])[0], run(parts)[0]) for _ in range(3 if slow else 15)]
    one, many = map(median, zip(*rounds, strict=True))
    cluster.clear()
    latencies: list[float] = []
    while len(latencies) < _SMALL_SAMPLES:
        latencies += run(parts, _SMALL_IN_A_ROUND)[1]
    cluster.check()
    details: dict[str, int | float | str] = {
        "a block's median seconds": median(latencies),
        "its p99 seconds": float(np.percentile(latencies, 99)),
    }
    return Result(name, size, many, "one request", one, details)


def _requests(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    scenario = setup.scenario
    block = scenario.destinations[0].block_tokens
    each = max(1, scenario.tokens // 8)
    needed = 8 * sum(rank.size for rank in (*scenario.sources, scenario.destinations[0]))
    if setup.device == "cpu" and needed > free_host_bytes() // 2:
        each = max(1, each // 8)
    size = replace(scenario, tokens=_REQUESTS * each).bytes
    scenario = replace(scenario, tokens=_REQUESTS * each + block)
    with Cluster(scenario.sources, scenario.destinations[:1], setup.device, LoadWorker) as cluster:
        cluster.fill()
        for path in setup.paths:
            name = f"{_REQUESTS} requests of {each:,} tokens, {path}"
            progress(f"load: {name}")
            cluster.open(path=path, arena_bytes=setup.arena_bytes)
            yield _at_once(cluster, each, block, name, size)


def _ranks(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    scenario = setup.scenario
    if setup.standard:
        layouts = (parse_layout("tp8,pp2"), parse_layout("pp4,cp4,hnd"))
        scenario = Scenario(PRESETS["llama-3-70b"], *layouts, scenario.tokens)
    sources, destinations = scenario.sources, scenario.destinations
    name = f"{len(sources)} senders to {len(destinations)} receivers, {scenario.name}"
    progress(f"load: {name}")
    with Cluster(sources, destinations, "cpu", LoadWorker) as cluster:
        everyone = cluster.prefill + cluster.decode
        cluster.fill()
        cluster.clear()
        cluster.open(arena_bytes=setup.arena_bytes)
        before = call_all(everyone, "resource_usage")
        times = []
        for key in ("cold", "warm"):
            call_all(cluster.prefill, "send", key)
            start = time.perf_counter()
            received = call_all(
                cluster.decode, "receive", key, cluster.addresses, len(destinations)
            )
            times.append(time.perf_counter() - start)
            call_all(cluster.prefill, "await_send")
        after = call_all(everyone, "resource_usage")
        cluster.check()
    details: dict[str, int | float | str] = {
        "with connecting seconds": times[0],
        "connections": sum(held[0] for held in after) // 2,
        "an agent's arena bytes": max(held[1] for held in after),
        "a process's other growth bytes": max(
            b[2] - a[2] for a, b in zip(before, after, strict=True)
        ),
    }
    yield Result(name, sum(stats.bytes for _, stats in received), times[1], details=details)


def load_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    yield "load", list(_requests(setup, progress))
    yield "ranks", list(_ranks(setup, progress))
