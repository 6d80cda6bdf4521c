"""The connection to this host's store, for lookups and all else but the copies themselves."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from .._errors import Error, InvalidArgument, PeerLost, Timeout
from .._store import Store
from . import logger
from .metrics import STORE_METRICS, MetricsRecorder
from .options import ConnectorOptions
from .own_store import OwnStore

T = TypeVar("T")

_RETRY_SECONDS = 2
# Lookups that wait for a slow tier each take one, and must not hold up the others.
_THREADS = 32


@dataclass(frozen=True)
class StoreStatus:
    socket: str = ""
    generation: int = 0
    """Increases whenever the host's ranks must reconnect. 0 until the store was first reached."""
    page_tokens: int = 0
    session: int = 0
    """Counts the connections. Each may be to another store, whose events have other numbers."""
    first_event: int = 0
    """The store's last event at the time of connecting, if events were asked for."""
    up: bool = False
    stalled: bool = False
    """Whether the store's answer to a probe is overdue, so that a new call would only wait."""


class StoreConnection:
    """Runs store calls on a thread pool, so that a slow tier or server never blocks the engine.

    A call that finds the connection missing or broken connects and retries once, so a store that
    starts late or restarts costs no hit.
    """

    def __init__(self, options: ConnectorOptions, page_tokens: int, with_events: bool) -> None:
        """`page_tokens` is the default for the engine's own store, which starts at once."""
        self._options, self._with_events = options, with_events
        self._status = StoreStatus()
        self._client: Store | None = None
        self._lock = threading.Lock()  # Guards replacing the client and the status.
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-store")
        self._probe: Future[None] | None = None
        self._probed_at = self._stalled_from = 0.0
        self._to_purge: set[str] = set()
        self._last_problem = ""
        self._last_counters: dict[str, int] = {}
        self._own: OwnStore | None = None
        if options.store is None:
            self._own = OwnStore({"page_tokens": page_tokens, **options.own_store}, options.timeout)
            self._adopt(*self._own.connect_first())

    def status(self) -> StoreStatus:
        """While there is no connection, this also tries to make one from time to time."""
        now = time.monotonic()
        if self._client is None and now > self._probed_at + _RETRY_SECONDS:
            self.probe()
        stalled = self._is_probing() and time.monotonic() >= self._stalled_from
        if self._client is None or self._to_purge or stalled:
            return replace(self._status, up=False, stalled=stalled)
        return self._status

    def call(self, work: Callable[[Store], T]) -> Future[T]:
        return self._threads.submit(self._run, work)

    def call_if_connected(self, work: Callable[[Store], object]) -> None:
        """Like `call`, for work that matters only to the present connection."""
        with suppress(RuntimeError):  # The connection is closed.
            if (client := self._client) is not None:
                self._threads.submit(work, client)

    def suspect_stall(self) -> None:
        """Treats the store as stalled until it answers a probe. Call it if a call is overdue."""
        self.probe()
        self._stalled_from = 0

    def probe(self, lost_generation: int = 0) -> None:
        """Checks in the background that the store answers.

        If it does and `lost_generation` is the current generation, the host's ranks are told to
        reconnect.
        """

        def ask(store: Store) -> None:
            _ = store.stats
            with self._lock:
                if self._status.generation == lost_generation:
                    self._status = replace(self._status, generation=lost_generation + 1)

        if not self._is_probing():
            self._probe, self._probed_at = self.call(ask), time.monotonic()
            self._stalled_from = self._probed_at + self._options.lookup_timeout

    def purge(self, models: Iterable[str]) -> None:
        """Removes the models' pages. If the store is down, the purge runs first when it is back."""
        seconds = 0 if self.status().stalled else self._options.timeout
        self._to_purge.update(models)
        wait([self.call(lambda _: None)], seconds)
        if self._to_purge:
            logger.warning("kvferry will remove the model's pages once the store answers")
            self.probe()

    def record_stats(self, metrics: MetricsRecorder) -> None:
        if self._own is None or (stats := self._own.stats()) is None:
            return
        for name, metric in STORE_METRICS.items():
            value = getattr(stats, name.removeprefix("store_"))
            if metric.kind == "gauge":
                metrics.set(name, value)
            elif increase := value - self._last_counters.get(name, 0):
                self._last_counters[name] = value
                metrics.count(name, amount=increase)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._client is not None:
            self._client.close()
        if self._own is not None:
            self._own.close()

    def _is_probing(self) -> bool:
        return self._probe is not None and not self._probe.done()

    def _run(self, work: Callable[[Store], T]) -> T:
        try:
            return self._attempt(work)
        except PeerLost:  # The store may have restarted.
            return self._attempt(work)

    def _attempt(self, work: Callable[[Store], T]) -> T:
        client = self._connected()
        try:
            for model in list(self._to_purge):
                client.purge(model)
                self._to_purge.discard(model)
            return work(client)
        except (PeerLost, Timeout, InvalidArgument) as error:
            if self._client is not client:  # Another thread has closed this client.
                raise PeerLost(str(error)) from None
            if not isinstance(error, InvalidArgument):
                self._drop(client, error)
            raise

    def _connected(self) -> Store:
        if (client := self._client) is not None:
            return client
        with self._lock:
            if self._client is not None:
                return self._client
            try:
                return self._adopt(*self._connect())
            except Error as error:
                self._warn(error)
                raise

    def _connect(self) -> tuple[str, Store]:
        if self._own is not None:
            return self._own.connect()
        path = str(self._options.store)
        return path, Store.connect(path, timeout=self._options.timeout)

    def _adopt(self, path: str, client: Store) -> Store:
        first_event = client.events().last if self._with_events else 0
        generation, session = self._status.generation + 1, self._status.session + 1
        self._status = StoreStatus(
            path, generation, client.page_tokens, session, first_event, up=True
        )
        if self._last_problem:
            logger.info("kvferry has its store at %s now", path)
        self._client, self._last_problem = client, ""
        return client

    def _drop(self, client: Store, cause: Error) -> None:
        with self._lock:
            if self._client is client:
                self._client = None
                self._warn(cause)
        client.close()

    def _warn(self, cause: Error) -> None:
        if str(cause) != self._last_problem:
            self._last_problem = str(cause)
            logger.warning("kvferry goes on without its store until that is there: %s", cause)
