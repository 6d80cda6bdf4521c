"""The `transfer` and `scaling` suites, which run agents in several processes."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from .._cli.cluster import Cluster, Scenario, free_host_bytes
from .._handle import Stats
from .peers import BaselineWorker, plain_stream_seconds
from .results import BenchSetup, Result, ShowProgress
from .timing import PlainCopy

_CASES = (("minimax-m3", "dep2", "tep2"), ("minimax-m3", "tep2", "dep2"))


def timed(
    cluster: Cluster, setup: BenchSetup, path: str, transport: str = "auto"
) -> tuple[float, Stats]:
    """The first decode rank's median time over warm transfers. Checks every byte afterwards."""
    cluster.open(path=path, transport=transport, arena_bytes=setup.arena_bytes)
    slow = cluster.transfer()[0][0] > 0.02 and cluster.transfer()[0][0] > 0.02
    cluster.clear()
    results = [cluster.transfer()[0] for _ in range(5 if slow else 51)]
    cluster.check()
    return median(seconds for seconds, _ in results), results[-1][1]


def _result(
    name: str, timing: tuple[float, Stats], baseline: str, baseline_seconds: float
) -> Result:
    seconds, stats = timing
    return Result(
        name,
        stats.bytes,
        seconds,
        baseline,
        baseline_seconds,
        {"lane": stats.lane, "chunks": stats.chunks, "launches": stats.launches},
    )


def _transfers(
    scenario: Scenario, setup: BenchSetup, device: str, progress: ShowProgress
) -> Iterator[Result]:
    destination = scenario.destinations[0]
    size = scenario.bytes
    memory = "GPU" if device == "cuda" else "host"
    with Cluster(scenario.sources, [destination], device, BaselineWorker) as cluster:
        progress(f"transfer: {scenario.name}, {memory} memory")
        cluster.fill()
        plain = PlainCopy(size, device).seconds()
        for path in replace(setup, device=device).paths:
            yield _result(
                f"{scenario.name}, {path}, {memory}",
                timed(cluster, setup, path),
                "plain copy",
                plain,
            )
        progress(f"transfer: {scenario.name}, {memory} memory, over TCP")
        over_tcp = timed(cluster, setup, "staged", "tcp")
        stream = plain_stream_seconds(cluster, size)
        yield _result(f"{scenario.name}, TCP, {memory}", over_tcp, "one plain TCP stream", stream)


def transfer_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    for device in dict.fromkeys((setup.device, "cpu")):
        for scenario in setup.scenarios(*_CASES):
            yield from _transfers(scenario, setup, device, progress)


def scaling_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    short = setup.scenario
    needed = 10 * sum(rank.size for rank in (*short.sources, short.destinations[0]))
    if setup.device == "cpu" and needed > free_host_bytes() // 2:
        short = replace(short, tokens=max(1, short.tokens // 10))
    first: dict[str, float] = {}
    for scenario in (short, replace(short, tokens=10 * short.tokens)):
        progress(f"scaling: {scenario.tokens:,} tokens")
        with Cluster(scenario.sources, scenario.destinations[:1], setup.device) as cluster:
            cluster.fill()
            for path in setup.paths:
                seconds, stats = timed(cluster, setup, path)
                yield Result(
                    f"{scenario.name}, {path}, {scenario.tokens:,} tokens",
                    stats.bytes,
                    seconds,
                    f"{short.tokens:,} tokens",
                    first.setdefault(path, seconds),
                    {
                        "a sender's arena bytes": cluster.prefill[0].call("arena_bytes"),
                        "peak bytes": cluster.prefill[0].call("await_send").staging_bytes,
                    },
                )
