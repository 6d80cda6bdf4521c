"""Carries out the scheduler's orders on one rank."""

import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from .._agent import Agent
from .._cache import Cache, Span
from .._completions import Completions
from .._errors import Cancelled, Error, InvalidArgument, Mismatch, PeerLost
from .._handle import Handle
from .._store import Hit, Store
from ._counters import Counters
from ._messages import Orders, Place, Rank, Receive, Report, Section, Sources
from ._options import Options

logger = init_logger("vllm.kvferry")


@dataclass(eq=False)
class _Move:
    """One order's handles, one for each section."""

    kind: str
    name: Any
    """Its request, or a put's number."""
    store: Store | None
    open: set[Handle] = field(default_factory=set)
    error: Error | None = None
    aborted: bool = False
    bytes: int = 0
    seconds: float = 0

    def cancel(self) -> None:
        for handle in self.open:
            handle.cancel()


class Worker:
    def __init__(self, options: Options, caches: Mapping[Section, Cache], ranks: int) -> None:
        self._options, self._caches, self._ranks = options, caches, ranks
        self._agent = Agent(**options.agent)
        self._store: Store | None = None
        self._completions = Completions()
        self._loads: dict[str, _Move] = {}
        self._results = KVConnectorTransferResults()
        self._report = Report()
        self._counters = Counters()

    def introduce(self) -> Rank:
        specs = {section: cache.spec for section, cache in self._caches.items()}
        return Rank(socket.gethostname(), self._agent.address, specs)

    def load(self, orders: Orders) -> None:
        if orders.store is not None:
            self._connect(orders.store)
        for decline in orders.declines:
            self._decline(decline.key, decline.sources)
        for receive in orders.receives:
            unread = dict(receive.sources)
            start = partial(self._receive, receive, unread)
            self._start("receive", receive.request, receive.places, start)
            self._decline(receive.key, unread)
        for restore in orders.restores:
            start = partial(self._restore, restore.hit)
            self._start("restore", restore.request, restore.places, start)

    def save(self, orders: Orders) -> None:
        """After the step's kernels are on the stream."""
        for send in orders.sends:
            self._start("send", send.request, send.places, partial(self._send, send.key))
        for put in orders.puts:
            self._start("put", put.number, put.places, partial(self._put, put.keys))

    def collect(self, finished: Iterable[str]) -> KVConnectorTransferResults:
        for name in finished:
            if (load := self._loads.get(name)) is not None:
                load.aborted = True
                load.cancel()
        for move, handle in self._completions.collect():
            move.open.remove(handle)
            stats = handle.stats
            move.bytes += stats.bytes
            move.seconds = max(move.seconds, stats.move_seconds)
            if stats.path == "staged" and stats.reason:
                logger.info_once("kvferry stages a transfer: %s", stats.reason)
            if (error := handle.error) is not None:
                self._fail(move, error)
            if not move.open:
                self._end(move)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.puts or report.store_lost else None

    def take_counters(self) -> Counters | None:
        if self._counters.is_empty():
            return None
        counters, self._counters = self._counters, Counters()
        return counters

    def close(self) -> None:
        self._agent.close()
        if self._store is not None:
            self._store.close()

    def _start(
        self, kind: str, name: Any, places: list[Place], start: Callable[[Section, Span], Handle]
    ) -> None:
        move = _Move(kind, name, self._store)
        if kind in ("receive", "restore"):
            self._loads[name] = move
        try:
            for place in places:
                if (cache := self._caches.get(place.section)) is not None:
                    handle = start(place.section, cache.span(place.blocks, place.tokens))
                    move.open.add(handle)
                    self._completions.add(handle, move)
        except Error as error:
            self._fail(move, error)
        if not move.open:
            self._end(move)

    def _send(self, key: str, section: Section, span: Span) -> Handle:
        return self._agent.send(f"{key}/{section.name}", span, ttl=self._options.ttl)

    def _receive(self, order: Receive, unread: Sources, section: Section, span: Span) -> Handle:
        if section.name not in unread:
            raise Mismatch(
                f"decode needs cache group {section.name}, but prefill has "
                f"{', '.join(order.sources)}; do their attention back ends or drafts differ?"
            )
        key = f"{order.key}/{section.name}"
        handle = self._agent.receive(key, span, unread[section.name], receivers=self._ranks)
        del unread[section.name]
        return handle

    def _decline(self, key: str, sources: Sources) -> None:
        for section, addresses in sources.items():
            with suppress(Error):  # The offer then lasts until it expires.
                self._agent.decline(f"{key}/{section}", addresses, receivers=self._ranks)

    def _restore(self, hit: Hit | None, _: Section, span: Span) -> Handle:
        if hit is None:
            raise Cancelled("the store was lost or reset after the lookup")
        return self._connected().restore(hit, span)

    def _put(self, keys: list[bytes], _: Section, span: Span) -> Handle:
        return self._connected().put(span, keys)

    def _connected(self) -> Store:
        if self._store is None:
            raise PeerLost("this rank has no connection to the store")
        return self._store

    def _connect(self, address: str) -> None:
        old, self._store = self._store, None
        if old is not None:
            old.close()
        gpu = next((cache._gpu for cache in self._caches.values()), None)
        try:
            self._store = Store.connect(address, timeout=self._options.timeout, gpu=gpu)
        except Error as error:
            logger.warning("kvferry cannot reach the store: %s", error)
            self._report.store_lost = True

    def _fail(self, move: _Move, error: Error) -> None:
        if move.error is None:
            move.error = error
            move.cancel()

    def _end(self, move: _Move) -> None:
        error = move.error
        if error is not None and not move.aborted:
            # A send is cancelled whenever decode's client hangs up.
            log = logger.info if isinstance(error, Cancelled) else logger.warning
            log("kvferry's %s %s failed: %s", move.kind, move.name, error)
        self._counters.add(move.kind, move.bytes, move.seconds, failed=error is not None)
        if move.kind == "send":
            self._results.finished_sending.add(move.name)
        elif move.kind == "put":
            self._report.puts[move.name] += 1
        else:
            del self._loads[move.name]
            self._results.finished_recving.add(move.name)
            if error is not None:
                self._results.failed_recving.add(move.name)
        broke = error is not None and not isinstance(error, InvalidArgument | Cancelled)
        if broke and move.kind in ("put", "restore") and move.store is self._store:
            self._report.store_lost = True
