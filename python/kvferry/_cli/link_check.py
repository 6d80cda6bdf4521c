"""`kvferry doctor --listen` and `--peer`: measure the link between two hosts."""

import logging
import os
import time
from statistics import median
from typing import Any

from .._agent import Agent
from .._engine.secret import find_secret
from .._errors import Error, InvalidArgument, Mismatch, PeerLost
from .._handle import Stats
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
    logging.basicConfig(format="%(message)s")  # Shows why a peer is refused.
    with _agent(listen, secret_file, **options) as agent:
        rank = SyntheticRank(_REQUEST.sources[0], device)
        rank.fill()
        sends = [agent.send(key, rank.span, ttl=_WAIT_SECONDS) for keys in _KEYS for key in keys]
        print(f"On the other host, run: kvferry doctor --peer {agent.address}", flush=True)
        try:
            for send in sends:
                send.wait()
        except Error as error:
            raise Error(f"no peer has finished, so run --listen again ({error})") from None
    print("The peer has finished, and shows the results.")


def _receive(agent: Agent, key: str, rank: SyntheticRank, peer: str) -> tuple[float, Stats]:
    start = time.perf_counter()
    try:
        received = agent.receive(key, rank.span, peer)
        received.wait()
    except InvalidArgument as error:
        raise InvalidArgument(
            f"--peer needs HOST:PORT, as --listen has printed it ({error})"
        ) from None
    except (PeerLost, Mismatch) as error:
        advice = (
            "`kvferry doctor --listen` must be running there, with this secret and no other peer"
        )
        raise Error(f"{peer} cannot be measured; {advice} ({error})") from None
    return time.perf_counter() - start, received.stats


def measure_peer(
    peer: str,
    listen: str | None,
    device: str,
    secret_file: str | None,
    transport: str,
    **options: Any,
) -> None:
    listen = listen or ("::" if peer.startswith("[") else "0.0.0.0")
    rank, out, lanes = SyntheticRank(_REQUEST.destinations[0], device), console.plain(), set()
    for keys, attempt in zip(_KEYS, (transport, "tcp"), strict=True):
        with _agent(listen, secret_file, transport=attempt, **options) as agent:
            if attempt in lanes:
                for key in keys:
                    agent.decline(key, peer)
                continue
            rank.clear()
            (first, stats), *warm = [_receive(agent, key, rank, peer) for key in keys]
        rank.check()
        lanes.add(stats.lane)
        seconds = median(each for each, _ in warm)
        out.print(
            f"{stats.lane}: {console.speed(stats.bytes, seconds)}; {console.size(stats.bytes)}, "
            f"first {console.duration(first)}, warm {console.duration(seconds)}",
            soft_wrap=True,
        )
        if stats.reason and attempt != "tcp":
            out.print(f"  Staged because {stats.reason}.", soft_wrap=True)
    out.print("Every byte is right.", style="green")
