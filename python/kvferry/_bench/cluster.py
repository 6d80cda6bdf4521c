"""The `cluster` suite: restores from another host, misses, and what a failing cluster costs."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, cycle
from statistics import median

import numpy as np

from .._cli import console
from .._cli.cluster import require_host_memory
from .._cli.geometry import RankGeometry
from .._cli.local_fleet import Host, LocalFleet, Process
from .._errors import Error
from .._keys import page_keys
from .._store import Store
from .packing import TiledRank, Values, sample_contents
from .results import BenchSetup, Result, ShowProgress, Table
from .store import PAGE_TOKENS
from .timing import wall_seconds

_CASE = ("llama-3-70b", "tp8", "tp8")
_ROUNDS = 9
_LOCAL_ROUNDS = 31
_MISSED_PAGES = 512
# A pool holds fewer than two requests, so with three in turn each is read from the cluster again.
_TURNS = 3
_SLOW_LINK = ("tbf", "rate", "10mbit", "burst", "64kb", "latency", "400ms")


class _Workload:
    """One rank's request, under ever new keys."""

    def __init__(self, geometry: RankGeometry, device: str) -> None:
        self.source, self.target = TiledRank(geometry, device), TiledRank(geometry, device)
        self.device, self.bytes, self.tokens = device, self.source.span.bytes, geometry.tokens
        self.pool_bytes = geometry.size * 5 // 4
        self._salts = count()

    def fill(self, values: Values) -> None:
        for rank in (self.source, self.target):
            rank.tile(values)
        self.source.fill()

    def fresh_keys(self, tokens: int) -> list[bytes]:
        return page_keys(np.arange(tokens), PAGE_TOKENS, salt=str(next(self._salts)))

    def put(self, store: Store) -> list[bytes]:
        """Returns the keys of the request, and of one more page, as its next turn would have."""
        keys = self.fresh_keys(self.tokens + PAGE_TOKENS)
        store.put(self.source.span, keys).wait()
        return keys

    def restore(self, store: Store, keys: list[bytes]) -> float:
        """Returns the seconds of the lookup alone."""
        start = time.perf_counter()
        with store.lookup(self.target.span._cache.spec, keys) as hit:
            seconds = time.perf_counter() - start
            if hit.tokens != self.tokens:
                raise Error(f"a lookup has found {hit.tokens} of {self.tokens} tokens")
            store.restore(hit, self.target.span).wait()
        return seconds


def _baseline_reader(stack: ExitStack, host: Host, size: int) -> Callable[[], float]:
    module = f"{__package__}.mooncake_reads"
    command = host.command(sys.executable, "-m", module, LocalFleet.master, host.address, size)
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)

    def read() -> float:
        assert process.stdout is not None
        print(file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise Error("Mooncake could not read the baseline's object")
        return float(line)

    return read


def _remote_restore(
    name: str, work: _Workload, writer: Store, reader: Store, baseline: Callable[[], float]
) -> Result:
    requests = []
    for _ in range(_TURNS):
        requests.append(work.put(writer))
        writer.flush()
    work.target.clear()
    turns, rounds, before = cycle(requests), [], reader.stats
    for _ in range(_ROUNDS + 1):
        start = time.perf_counter()
        lookup = work.restore(reader, next(turns))
        rounds.append((time.perf_counter() - start, lookup, baseline()))
    work.target.check()
    whole, lookup, plain = map(median, zip(*rounds[1:], strict=True))
    remote = reader.stats.cluster_hit_tokens - before.cluster_hit_tokens
    details: dict[str, int | float | str] = {
        "speed ratio of the lookup alone": plain / lookup,
        "share from the cluster": remote / len(rounds) / work.tokens,
    }
    return Result(name, work.bytes, whole, "Mooncake's read", plain, details)


def _miss(work: _Workload, store: Store) -> Result:
    spec = work.target.span._cache.spec
    requests = iter([work.fresh_keys(_MISSED_PAGES * PAGE_TOKENS) for _ in range(_LOCAL_ROUNDS)])
    times = [
        wall_seconds(lambda: store.lookup(spec, next(requests)), "cpu")
        for _ in range(_LOCAL_ROUNDS)
    ]
    return Result(f"a lookup of {_MISSED_PAGES} pages that misses", 0, median(times))


def _local_round(work: _Workload, store: Store) -> tuple[float, float]:
    """The seconds of a put, and of the lookup and restore of the next turn."""
    start = time.perf_counter()
    keys = work.put(store)
    between = time.perf_counter()
    work.restore(store, keys)
    return between - start, time.perf_counter() - between


def _local_moves(
    state: str, work: _Workload, server: Process, member: Store, alone: Store
) -> Iterator[Result]:
    """The two stores take turns. The member's `server` is stopped while it is not its turn, so that
    its threads cannot slow the baseline."""
    rounds = []
    for _ in range(_LOCAL_ROUNDS):
        own = _local_round(work, member)
        server.send_signal(signal.SIGSTOP)
        rounds.append((*own, *_local_round(work, alone)))
        server.send_signal(signal.SIGCONT)
    put, hit, plain_put, plain_hit = map(median, zip(*rounds, strict=True))
    yield Result(f"{state}, put", work.bytes, put, "no cluster", plain_put)
    yield Result(f"{state}, local hit", work.bytes, hit, "no cluster", plain_hit)


def _faults(master: Process, member: Host) -> Iterator[str]:
    """Yields the name of each state of the cluster while that state lasts."""
    member.run("tc", "qdisc", "add", "dev", "cable", "root", *_SLOW_LINK)
    yield "a link of 10 Mbit/s"
    member.run("tc", "qdisc", "delete", "dev", "cable", "root")
    master.send_signal(signal.SIGSTOP)
    yield "the master is stopped"
    master.kill()
    yield "the master is gone"


def cluster_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.scenario.tokens % PAGE_TOKENS:
        console.note(f"cluster: left out; it needs --tokens to be a multiple of {PAGE_TOKENS}")
        return
    geometry = setup.scenarios(_CASE)[0].sources[0]
    contents = sample_contents(setup.cache_sample)
    lent_requests = 2 * (_TURNS * len(contents) + 1)
    require_host_memory([geometry] * (lent_requests + 12), "cpu")
    work = _Workload(geometry, setup.device)
    with LocalFleet(2) as fleet:
        master = fleet.start_master()
        near, far = fleet.hosts
        lent = max(lent_requests * geometry.size, 64 << 20)
        far.serve("--host-bytes", work.pool_bytes, "--cluster-bytes", lent)
        server = near.serve("--host-bytes", work.pool_bytes)
        writer = fleet.enter_context(Store.connect(far.socket, pack=True))
        reader = fleet.enter_context(Store.connect(near.socket))
        baseline = _baseline_reader(fleet, near, work.bytes)
        restores = []
        for name, values in contents.items():
            progress(f"cluster: {name}")
            work.fill(values)
            restores.append(_remote_restore(name, work, writer, reader, baseline))
        yield "restore from another host", restores
        yield "cluster miss", [_miss(work, reader)]

        server.kill()
        server.wait()
        sizes = ("--host-bytes", 2 * work.pool_bytes)
        server = near.serve(*sizes)
        address = near.socket.with_name("alone.sock")
        near.await_serving(near.start(sys.executable, "-m", "kvferry", "serve", address, *sizes))
        member, alone = (fleet.enter_context(Store.connect(at)) for at in (near.socket, address))
        local_moves: list[Result] = []
        for state in _faults(master, near):
            progress(f"cluster: {state}")
            local_moves += _local_moves(state, work, server, member, alone)
    yield "a failing cluster", local_moves
