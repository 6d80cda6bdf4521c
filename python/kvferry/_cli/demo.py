"""`kvferry demo`: moves a request between real processes, and checks every byte."""

from statistics import median

from . import console
from .cluster import Cluster, Scenario

_WARM_ROUNDS = 3


def demo(scenario: Scenario, device: str, **agent_options: object) -> None:
    with (
        console.progress() as progress,
        Cluster(scenario.sources, scenario.destinations, device) as cluster,
    ):
        progress(
            f"starting {len(cluster.prefill)} prefill and {len(cluster.decode)} decode processes"
        )
        cluster.fill()
        cluster.clear()
        cluster.open(**agent_options)
        progress("moving the request")
        first = cluster.transfer()
        cluster.clear()
        warm = [cluster.transfer() for _ in range(_WARM_ROUNDS)]
        progress("checking every byte")
        cluster.check()
        names = [f"{rank.name} (pid {rank.pid})" for rank in cluster.decode]

    rows = []
    for index, (cold, stats) in enumerate(first):
        seconds = median(results[index][0] for results in warm)
        rows.append(
            (
                names[index],
                console.size(stats.bytes),
                stats.lane or stats.path,
                str(stats.chunks),
                str(stats.launches),
                console.duration(cold),
                console.duration(seconds),
                console.speed(stats.bytes, seconds),
            )
        )
    title = f"{scenario.name}, {scenario.tokens:,} tokens, on {console.machine(device)}"
    console.print_table(
        title, ("receiver", "moved", "lane", "chunks", "launches", "first", "warm", "speed"), rows
    )
    out = console.plain()
    for reason in sorted({stats.reason for _, stats in first} - {""}):
        out.print(f"Staged because {reason}.")
    total = console.size(sum(stats.bytes for _, stats in first))
    out.print(f"Every byte is right: {total} arrived, and nothing else changed.", style="green")
