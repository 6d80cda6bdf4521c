"""One request's asynchronous lookup in each host's store, which the scheduler polls."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._errors import Error
from .._spec import CacheSpec
from .._store import Hit, Store
from .host_stores import Connection, HostStores
from .metrics import MetricsRecorder

# A lookup in host memory takes far less than this. A slower one is polled in later steps.
_INLINE_WAIT_SECONDS = 0.002
_LEASE_SECONDS = 120
# A store stops waiting for its tiers after this share of the time, so that its reply is in time.
_SHARE_FOR_TIERS = 0.8


class _LookupResult(NamedTuple):
    hit: Hit
    shared_tokens: int
    seconds: float


def _without_windows(specs: list[CacheSpec]) -> list[CacheSpec]:
    whole = ((spec, [p for p in spec.planes if not (p.window or p.state)]) for spec in specs)
    return [replace(spec, planes=tuple(planes)) for spec, planes in whole if planes]


def _look_up(
    specs: list[CacheSpec], keys: list[bytes], timeout: float, store: Store
) -> _LookupResult:
    started = time.monotonic()
    hit, shared = store.lookup(specs, keys, ttl=_LEASE_SECONDS, timeout=timeout), 0
    has_windows = any(plane.window for spec in specs for plane in spec.planes)
    if has_windows and (whole := _without_windows(specs)):
        shared = store.peek(whole, keys)
    return _LookupResult(hit, shared, time.monotonic() - started)


def _end_lease(hit: Hit, store: Store) -> None:
    store._native.release(hit._lease)  # The hit may be a pickled copy, which cannot do so itself.


def _release(connection: Connection, hit: Hit) -> None:
    if hit:
        connection.call_if_connected(partial(_end_lease, hit))


def _release_late(connection: Connection, finished: Future[_LookupResult]) -> None:
    if finished.exception() is None:
        _release(connection, finished.result().hit)


class StoreLookup:
    """A lookup in progress. If any store fails or exceeds `timeout`, the result is a miss."""

    def __init__(
        self,
        stores: HostStores,
        specs: Mapping[str, list[CacheSpec]],
        keys: list[bytes],
        timeout: float,
        metrics: MetricsRecorder,
    ) -> None:
        """`specs` are by host."""
        self._stores, self._specs, self._keys, self._metrics = stores, specs, keys, metrics
        self._started = time.monotonic()
        self._deadline = self._started + timeout
        self._pending: dict[str, Future[_LookupResult]] = {}
        self._results: dict[str, _LookupResult] = {}
        if not stores.is_stalled():
            for host in specs:
                self._ask(host, len(keys))
            wait(self._pending.values(), _INLINE_WAIT_SECONDS if len(specs) == 1 else 0)

    @property
    def hits(self) -> dict[str, Hit]:
        return {host: result.hit for host, result in self._results.items()}

    @property
    def tokens(self) -> int:
        """The length on which all hosts agree."""
        return min((result.hit.tokens for result in self._results.values()), default=0)

    @property
    def shared_tokens(self) -> int:
        """For a model with windows: how many tokens the stores have of its full attention."""
        return min((result.shared_tokens for result in self._results.values()), default=0)

    def poll(self) -> bool:
        """Whether the lookup has finished, failed or timed out."""
        if not self._pending:
            return True
        try:
            for host in [host for host, future in self._pending.items() if future.done()]:
                self._results[host] = self._pending.pop(host).result()
        except Error:  # The connection has logged it.
            self.release()
            return True
        if not self._pending:
            self._ask_again_where_longer()
        if not self._pending:
            seconds = max(result.seconds for result in self._results.values())
            self._metrics.observe("latency_seconds", "lookup", seconds)
        elif time.monotonic() > self._deadline:
            self._metrics.count("lookup_timeouts")
            for host in self._pending:
                self._stores.connections[host].suspect_stall()
            self.release()
        return not self._pending

    def lease_may_expire(self) -> bool:
        """Whether the hit is so old that its lease could run out before a restore begins."""
        return not self._pending and time.monotonic() > self._started + _LEASE_SECONDS / 2

    def release(self) -> None:
        for host, pending in self._pending.items():
            if not pending.cancel():
                pending.add_done_callback(partial(_release_late, self._stores.connections[host]))
        for host, result in self._results.items():
            _release(self._stores.connections[host], result.hit)
        self._pending, self._results = {}, {}

    def _ask(self, host: str, pages: int) -> None:
        timeout = max(0, self._deadline - time.monotonic()) * _SHARE_FOR_TIERS
        work = partial(_look_up, self._specs[host], self._keys[:pages], timeout)
        self._pending[host] = self._stores.connections[host].call(work)

    def _ask_again_where_longer(self) -> None:
        """A longer hit need not have the state or the window at the shortest one's end."""
        shortest = self.tokens
        for host, hit in self.hits.items():
            planes = (plane for spec in self._specs[host] for plane in spec.planes)
            if 0 < shortest < hit.tokens and any(plane.window or plane.state for plane in planes):
                _release(self._stores.connections[host], self._results.pop(host).hit)
                self._ask(host, shortest // self._stores.page_tokens)
