"""The stores of all hosts on which an engine has ranks, as its scheduler sees them."""

import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait

from .._errors import InvalidArgument
from .._store import Store
from . import logger
from .metrics import MetricsRecorder
from .options import ConnectorOptions
from .orders import HostOrders, StepOrders, StoreAddress, WorkerReport
from .store_connection import StoreConnection
from .store_relay import RelayedConnection

Connection = StoreConnection | RelayedConnection

_RETRY_SECONDS = 2


def _page_tokens_of(store: Store) -> int:
    return store.page_tokens


class HostStores:
    """Each rank uses its own host's store. All of those must be up, and have pages of one size."""

    def __init__(
        self,
        options: ConnectorOptions,
        hosts: Sequence[str],
        default_page_tokens: int,
        fits: Callable[[int], bool],
        with_events: bool = False,
    ) -> None:
        """`hosts` are by rank. Raises if the stores are there and `fits` refuses their pages."""
        self._options, self._default, self._fits = options, default_page_tokens, fits
        self._with_events, here = with_events, socket.gethostname()
        self._first_ranks = {host: rank for rank, host in reversed([*enumerate(hosts)])}
        elsewhere = sorted(self._first_ranks.keys() - {here})
        if elsewhere and options.store is None:
            raise InvalidArgument(
                f"an engine's own store serves one host, but a rank is on {elsewhere[0]}; "
                'run `kvferry serve` on each host, and give its socket as the option "store"'
            )
        self._relayed = {host: RelayedConnection() for host in elsewhere}
        self._local = None
        self.connections: dict[str, Connection] = {}
        if here in self._first_ranks:
            self._local = StoreConnection(options, default_page_tokens, with_events)
            self.connections[here] = self._local
        self.connections |= self._relayed
        self.page_tokens = 0
        """0 until all stores have been reached. It never changes after that."""
        self._announced: dict[str, StoreAddress] = {}
        self._attempts: dict[str, Future[int]] = {}
        self._probed_at = 0.0
        self._last_problem = ""
        wait(self._try_to_connect(), 0 if self._relayed else options.timeout)
        if problem := self._adopt_page_tokens():
            self.close()
            raise InvalidArgument(problem)

    def try_first_connection(self) -> Callable[[], bool]:
        """For a new request, which could have a hit if the stores have come up since the last.

        Returns a function that tells whether the request should still wait for the attempt.
        """
        attempts = [] if self.page_tokens else self._try_to_connect()
        deadline = time.monotonic() + self._options.lookup_timeout

        def is_connecting() -> bool:
            is_open = not all(attempt.done() for attempt in attempts)
            return bool(attempts) and not self.is_up() and is_open and time.monotonic() < deadline

        return is_connecting

    def is_up(self) -> bool:
        if not self.page_tokens or self._last_problem:
            self._warn(self._adopt_page_tokens())
        statuses = [connection.status() for connection in self.connections.values()]
        if not all(status.up for status in statuses):
            return False
        if any(status.page_tokens != self.page_tokens for status in statuses):
            self._warn(self._adopt_page_tokens())
            return False
        return True

    def is_stalled(self) -> bool:
        return any(connection.status().stalled for connection in self.connections.values())

    def probe(self) -> None:
        for connection in self.connections.values():
            connection.probe()

    def purge(self, models: Iterable[str]) -> None:
        for connection in self.connections.values():
            connection.purge(list(models))

    def add_orders(self, orders: StepOrders) -> None:
        for host, address in self._new_addresses().items():
            orders.hosts[host] = HostOrders(address)
            self._announced[host] = address
        for host, connection in self._relayed.items():
            if calls := connection.take_calls():
                for_host = orders.hosts.setdefault(host, HostOrders())
                for_host.calls, for_host.relay_rank = calls, self._first_ranks[host]
                for_host.with_events = self._with_events

    def handle_report(self, report: WorkerReport) -> None:
        for host, relayed in report.relays.items():
            self._relayed[host].handle_report(relayed)
        for host, generation in report.lost_stores.items():
            self.connections[host].probe(generation)

    def needs_steps(self) -> bool:
        relays = any(connection.needs_steps() for connection in self._relayed.values())
        return relays or bool(self._new_addresses())

    def record_stats(self, metrics: MetricsRecorder) -> None:
        if self._local is not None:
            self._local.record_stats(metrics)

    def close(self) -> None:
        if self._local is not None:
            self._local.close()

    def _try_to_connect(self) -> list[Future[int]]:
        for host, connection in self.connections.items():
            if host not in self._attempts or self._attempts[host].done():
                self._attempts[host] = connection.call(_page_tokens_of)
        return list(self._attempts.values())

    def _new_addresses(self) -> dict[str, StoreAddress]:
        statuses = {host: connection.status() for host, connection in self.connections.items()}
        addresses = {host: StoreAddress(s.socket, s.generation) for host, s in statuses.items()}
        return {h: a for h, a in addresses.items() if a.generation and a != self._announced.get(h)}

    def _adopt_page_tokens(self) -> str:
        """Returns why the stores' page sizes cannot be used, if all are known and that is so."""
        sizes = {connection.status().page_tokens for connection in self.connections.values()}
        if 0 in sizes:
            return ""
        if len(sizes | {self.page_tokens or min(sizes)}) > 1:
            found = " and ".join(map(str, sorted(sizes | {self.page_tokens} - {0})))
            return f"its stores have had pages of {found} tokens; they need one size"
        if not self._fits(size := sizes.pop()):
            return (
                f"the store's pages have {size} tokens, which does not fit this engine's blocks; "
                f"{self._default} would"
            )
        self.page_tokens = size
        return ""

    def _warn(self, problem: str) -> None:
        if problem and problem != self._last_problem:
            logger.warning("kvferry goes on without its store: %s", problem)
        self._last_problem = problem
        # Only a call shows that such a store has been replaced.
        if problem and time.monotonic() > self._probed_at + _RETRY_SECONDS:
            self._probed_at = time.monotonic()
            self.probe()
