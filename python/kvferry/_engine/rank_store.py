"""A rank's use of its host's store: its own client, and the relay if the scheduler needs one."""

import socket
from collections.abc import Callable, Mapping
from typing import Any

from .._cache import Span
from .._errors import Cancelled, Error, InvalidArgument, PeerLost
from .._handle import Handle
from .._policy import CopyPolicy
from .._store import Hit, Store
from . import logger
from .options import ConnectorOptions
from .orders import StepOrders, StoreAddress, WorkerReport
from .store_relay import StoreRelay

# No request waits for a put, and the model runs faster beside a smaller kernel.
_POLICY = CopyPolicy(max_sms_to_host=2)
# Giving up on the store is costly: the rank must then connect, and pin the pool, again.
_LEAST_PATIENCE_SECONDS = 2


class RankStore:
    def __init__(self, options: ConnectorOptions, rank: int, gpu: int | None) -> None:
        self._options, self._rank, self._gpu = options, rank, gpu
        self.host = socket.gethostname()
        self.client: Store | None = None
        self.generation = 0
        self._lost_generation = 0
        self._relay: StoreRelay | None = None

    def follow(self, orders: StepOrders, before_closing: Callable[[], None]) -> None:
        """`before_closing` is called before a client is closed, which cancels its restores."""
        if (own := orders.hosts.get(self.host)) is None:
            return
        if own.calls and own.relay_rank == self._rank:
            self._relay = self._relay or StoreRelay(self._options, own.with_events)
            self._relay.start(own.calls)
        if own.address is not None:
            if self.client is not None:
                before_closing()
                self.client.close()
            self._connect(own.address)

    def put(self, span: Span, keys: list[bytes], stream: Any = None) -> Handle:
        return self._connected().put(span, keys, stream=stream)

    def restore(self, hits: Mapping[str, Hit], span: Span, stream: Any) -> Handle:
        """`hits` are by host."""
        if (hit := hits.get(self.host)) is None:
            raise Cancelled("the store was lost or reset after the lookup")
        return self._connected().restore(hit, span, stream=stream)

    def note_failure(self, error: Error | None, generation: int) -> None:
        """For a put or a restore that was started with the client of that generation."""
        if error is not None and not isinstance(error, InvalidArgument | Cancelled):
            self._note_loss(generation)

    def _note_loss(self, generation: int) -> None:
        self._lost_generation = max(self._lost_generation, generation)

    def add_to_report(self, report: WorkerReport) -> None:
        if self._lost_generation:
            report.lost_stores[self.host], self._lost_generation = self._lost_generation, 0
        if self._relay is not None and (relayed := self._relay.take_report()) is not None:
            report.relays[self.host] = relayed

    def close(self) -> None:
        for part in (self.client, self._relay):
            if part is not None:
                part.close()

    def _connected(self) -> Store:
        if self.client is None:
            raise PeerLost("this rank has no connection to the store")
        return self.client

    def _connect(self, address: StoreAddress) -> None:
        self.client, self.generation, options = None, address.generation, self._options
        # While the store does not answer, a restore blocks the engine, and a put holds its blocks.
        patience = max(options.lookup_timeout, _LEAST_PATIENCE_SECONDS)
        try:
            self.client = Store.connect(
                address.socket,
                timeout=min(options.timeout, patience),
                policy=_POLICY,
                gpu=self._gpu,
                pack=options.agent.get("pack"),
            )
        except Error as error:
            logger.warning("kvferry cannot reach the store: %s", error)
            self._note_loss(address.generation)
