"""`kvferry doctor --listen` and `--peer`: measure the link between two hosts."""

import os
import time
from statistics import median
from typing import Any

from .._agent import Agent
from .._engine.secret import find_secret
from .._errors import Error, InvalidArgument
from .._models import Model, attention
from . import console
from .cluster import Scenario
from .layouts import parse_layout
from .rank import SyntheticRank

_ONE_RANK = parse_layout("tp1")
_REQUEST = Scenario(Model("doctor", attention(range(16), 8, 128)), _ONE_RANK, _ONE_RANK, 4096)
_ROUNDS = 4  # The first also connects.
# The peer tries its best lane, and then TCP.
_KEYS = [[f"doctor {attempt} {number}" for number in range(_ROUNDS)] for attempt in range(2)]
_WAIT_SECONDS = 3600


def _agent(listen: str, secret_file: str | None, **options: Any) -> Agent:
    if secret_file is None and not os.environ.get("KVFERRY_SECRET", "").strip():
        raise InvalidArgument(
            "both hosts need one secret; give --secret-file or set KVFERRY_SECRET"
        )
    return Agent(listen=listen, secret=find_secret(secret_file, None).for_agents, **options)


def serve_one_peer(listen: str, device: str, secret_file: str | None, **options: Any) -> None:
    with _agent(listen, secret_file, **options) as agent:
        rank = SyntheticRank(_REQUEST.sources[0], device)
        rank.fill()
        sends = [agent.send(key, rank.span, ttl=_WAIT_SECONDS) for keys in _KEYS for key in keys]
        print(f"On the other host, run: kvferry doctor --peer {agent.address}", flush=True)
        for send in sends:
            send.wait()
    print("The peer has finished, and shows the results.")


def measure_peer(
    peer: str, listen: str, device: str, secret_file: str | None, transport: str, **options: Any
) -> None:
    rank, out, lanes = SyntheticRank(_REQUEST.destinations[0], device), console.plain(), set()
    for keys, attempt in zip(_KEYS, (transport, "tcp"), strict=True):
        with _agent(listen, secret_file, transport=attempt, **options) as agent:
            if attempt in lanes:
                for key in keys:
                    agent.decline(key, peer)
                continue
            rank.clear()
            times = []
            for key in keys:
                start = time.perf_counter()
                received = agent.receive(key, rank.span, peer)
                received.wait()
                times.append(time.perf_counter() - start)
        try:
            rank.check()
        except Error as error:
            raise Error(f"the lane {received.stats.lane} has damaged the cache: {error}") from None
        stats, seconds = received.stats, median(times[1:])
        lanes.add(stats.lane)
        out.print(
            f"{stats.lane}: {console.speed(stats.bytes, seconds)}; {console.size(stats.bytes)} "
            f"took {console.duration(seconds)}, or {console.duration(times[0])} with connecting",
            soft_wrap=True,
        )
        if stats.reason and attempt != "tcp":
            out.print(f"  Staged because {stats.reason}.", soft_wrap=True)
    out.print("Every byte is right.", style="green")
