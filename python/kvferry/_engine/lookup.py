"""One request's asynchronous store lookup, which the scheduler polls."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._errors import Error
from .._spec import CacheSpec
from .._store import Hit, Store
from .metrics import MetricsRecorder
from .store_connection import StoreConnection

# A lookup in host memory takes far less than this. A slower one is polled in later steps.
_INLINE_WAIT_SECONDS = 0.002
_LEASE_SECONDS = 120


class _LookupResult(NamedTuple):
    hit: Hit
    shared_tokens: int
    seconds: float


def _without_windows(specs: list[CacheSpec]) -> list[CacheSpec]:
    whole = ((spec, [p for p in spec.planes if not (p.window or p.state)]) for spec in specs)
    return [replace(spec, planes=tuple(planes)) for spec, planes in whole if planes]


def _look_up(
    specs: list[CacheSpec], keys: list[bytes], started: float, store: Store
) -> _LookupResult:
    hit, shared = store.lookup(specs, keys, ttl=_LEASE_SECONDS), 0
    has_windows = any(plane.window for spec in specs for plane in spec.planes)
    if has_windows and (whole := _without_windows(specs)):
        shared = store.peek(whole, keys)
    return _LookupResult(hit, shared, time.monotonic() - started)


class StoreLookup:
    """A lookup in progress. If the store fails or exceeds `timeout`, the result is a miss."""

    def __init__(
        self,
        connection: StoreConnection,
        specs: list[CacheSpec],
        keys: list[bytes],
        timeout: float,
        metrics: MetricsRecorder,
    ) -> None:
        self._connection, self._timeout, self._metrics = connection, timeout, metrics
        self._started = time.monotonic()
        self._pending: Future[_LookupResult] | None = None
        self.hit: Hit | None = None
        self.shared_tokens = 0
        """For a model with windows: how many tokens the store has of its full-attention planes."""
        if not connection.is_stalled():
            self._pending = connection.call(partial(_look_up, specs, keys, self._started))
            wait([self._pending], _INLINE_WAIT_SECONDS)

    @property
    def tokens(self) -> int:
        return 0 if self.hit is None else self.hit.tokens

    def poll(self) -> bool:
        """Whether the lookup has finished, failed or timed out."""
        if self._pending is None:
            return True
        if self._pending.done():
            with suppress(Error):  # The connection has logged the error.
                self.hit, self.shared_tokens, seconds = self._pending.result()
                self._metrics.observe("latency_seconds", "lookup", seconds)
            self._pending = None
        elif time.monotonic() > self._started + self._timeout:
            self._metrics.count("lookup_timeouts")
            self.release()
            self._connection.suspect_stall()
        return self._pending is None

    def lease_may_expire(self) -> bool:
        """Whether the hit is so old that its lease could run out before a restore begins."""
        return self._pending is None and time.monotonic() > self._started + _LEASE_SECONDS / 2

    def release(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and not pending.cancel():
            pending.add_done_callback(self._release_late)
        elif self.hit:
            self._connection.release(self.hit)

    def _release_late(self, finished: Future[_LookupResult]) -> None:
        if finished.exception() is None:
            self._connection.release(finished.result().hit)
