"""The scheduler's connection to a store."""

import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._errors import Error, InvalidArgument, Mismatch, PeerLost, Timeout
from .._store import Hit, Store
from . import logger
from .metrics import STORE_METRICS, MetricsRecorder
from .options import ConnectorOptions
from .orders import RankInfo, StoreAddress
from .own_store import OwnStore

T = TypeVar("T")

_RETRY_SECONDS = 2
_THREADS = 4


class StoreConnection:
    """Runs store calls on a thread pool, so that a slow disk or server never blocks the engine.

    A call that finds the connection broken reconnects and retries once, so a restart of the store
    costs no hit.
    """

    def __init__(
        self, options: ConnectorOptions, ranks: Sequence[RankInfo], page_tokens: int
    ) -> None:
        """`page_tokens` is the default for the engine's own store."""
        if elsewhere := {rank.host for rank in ranks} - {socket.gethostname()}:
            raise InvalidArgument(
                f"a store serves one host, but this engine has ranks on {min(elsewhere)} too"
            )
        self._timeout, self._lookup_timeout = options.timeout, options.lookup_timeout
        self._own: OwnStore | None = None
        self._connect: Callable[[], tuple[str, Store]]
        if options.store is None:
            self._own = OwnStore({"page_tokens": page_tokens, **options.own_store}, self._timeout)
            self._connect = self._own.connect
            path, client = self._own.connect_first()
        else:
            self._connect = partial(self._connect_to_served, options.store)
            path, client = self._connect()
        self.page_tokens = client.page_tokens
        self.address = StoreAddress(path, generation=1)
        self._client: Store | None = client
        self._lock = threading.Lock()  # Guards replacing the client and the address.
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-store")
        self._probe: Future[None] | None = None
        self._probed_at = self._stalled_from = 0.0
        self._to_purge: set[str] = set()
        self._last_problem = ""
        self._last_counters: dict[str, int] = {}

    def call(self, work: Callable[[Store], T]) -> Future[T]:
        return self._threads.submit(self._run, work)

    def release(self, hit: Hit) -> None:
        with suppress(RuntimeError):  # The connection is closed, which has ended the lease.
            self._threads.submit(hit.release)

    def is_stalled(self) -> bool:
        """Whether the store's answer to a probe is overdue, so that a new call would only wait."""
        return self._is_probing() and time.monotonic() >= self._stalled_from

    def suspect_stall(self) -> None:
        """Treats the store as stalled until it answers a probe.

        Called when a call is overdue. If only the disk was slow, the probe is answered at once.
        """
        self.probe()
        self._stalled_from = 0

    def is_up(self) -> bool:
        """Whether the store is usable. While disconnected, this also retries periodically."""
        if self._client is None and time.monotonic() > self._probed_at + _RETRY_SECONDS:
            self.probe()
        return self._client is not None and not self._to_purge and not self.is_stalled()

    def probe(self, lost_generation: int = 0) -> None:
        """Checks in the background that the store answers.

        If it does and `lost_generation` is the current generation, the workers are told to
        reconnect.
        """

        def ask(store: Store) -> None:
            _ = store.stats
            with self._lock:
                if self.address.generation == lost_generation:
                    self.address = self.address._replace(generation=lost_generation + 1)

        if not self._is_probing():
            self._probe, self._probed_at = self.call(ask), time.monotonic()
            self._stalled_from = self._probed_at + self._lookup_timeout

    def purge(self, models: Iterable[str]) -> None:
        """Removes the models' pages. If the store is down, the purge runs first when it is back."""
        self._to_purge.update(models)
        wait([self.call(lambda _: None)], 0 if self.is_stalled() else self._timeout)
        if self._to_purge:
            logger.warning("kvferry will remove the model's pages once the store answers")
            self.probe()

    def record_health(self, metrics: MetricsRecorder) -> None:
        metrics.set("store_up", int(self._client is not None and not self.is_stalled()))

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

    def _connect_to_served(self, path: str) -> tuple[str, Store]:
        return path, Store.connect(path, timeout=self._timeout)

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
            if self._client is None:
                try:
                    path, client = self._connect()
                    self._require_same_pages(client)
                except Error as error:
                    self._warn(error)
                    raise
                self.address = StoreAddress(path, self.address.generation + 1)
                self._client, self._last_problem = client, ""
                logger.info("kvferry has its store again")
            return self._client

    def _require_same_pages(self, client: Store) -> None:
        if (tokens := client.page_tokens) != self.page_tokens:
            client.close()
            raise Mismatch(f"its pages now have {tokens} tokens, not {self.page_tokens}")

    def _drop(self, client: Store, cause: Error) -> None:
        with self._lock:
            if self._client is client:
                self._client = None
                self._warn(cause)
        client.close()

    def _warn(self, cause: Error) -> None:
        if str(cause) != self._last_problem:
            self._last_problem = str(cause)
            logger.warning("kvferry goes on without its store until that is back: %s", cause)
