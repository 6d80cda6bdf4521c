"""Carries out the scheduler's orders on one rank."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address

from .._agent import Agent
from .._cache import Cache, Span
from .._completions import Completions
from .._errors import Cancelled, Error, InvalidArgument, Mismatch, PeerLost, Timeout
from .._handle import Handle
from .._spec import CacheSpec
from .._store import Store
from . import logger
from .adapters import Adapter
from .metrics import MetricsRecorder
from .options import ConnectorOptions
from .orders import (
    CacheSection,
    MoveOrder,
    Put,
    Receive,
    RemoteOffer,
    Restore,
    Send,
    SourceAddresses,
    StepOrders,
    StoreAddress,
    WorkerReport,
)

# Limits the life of an offer that a decode engine renews forever.
_MAX_OFFER_SECONDS = 3600


@dataclass
class FinishedLoads:
    """The requests whose receives and restores have ended."""

    ended: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _OpenMove:
    """An order in progress, with one handle for each of its spans."""

    order: MoveOrder
    store_generation: int
    handles: set[Handle] = field(default_factory=set)
    error: Error | None = None
    abandoned: bool = False
    """The scheduler no longer wants the result, so a failure is not reported or logged."""
    bytes: int = 0
    move_seconds: float = 0
    total_seconds: float = 0

    @property
    def kind(self) -> str:
        return type(self.order).__name__.lower()

    def cancel(self) -> None:
        for handle in self.handles:
            handle.cancel()


def _start_agent(options: ConnectorOptions) -> Agent:
    agent = Agent(**options.agent, secret=options.secret.for_agents)
    host = agent.address.rpartition(":")[0].strip("[]")
    if not options.secret.given and not ip_address(host).is_loopback:
        agent.close()
        raise InvalidArgument(
            f"listen is {options.agent['listen']!r}, which is not loopback and so needs a secret "
            "that the other hosts have too; set secret_file or KVFERRY_SECRET"
        )
    return agent


class ConnectorWorker:
    """One rank's agent and store client, and the orders that it has in progress."""

    def __init__(
        self,
        options: ConnectorOptions,
        describe: Callable[[str], Mapping[CacheSection, Cache]],
        is_current: Callable[[Adapter | None], bool],
        rank: int,
        ranks: int,
    ) -> None:
        """Describes the rank's caches and starts its agent.

        Args:
            describe: Makes this rank's caches for a model's identity.
            is_current: Whether the weights and the given adapter are as the scheduler knows them.
        """
        self._options, self._describe, self._is_current = options, describe, is_current
        self._rank, self._ranks = rank, ranks
        self._model = ""
        self._caches: Mapping[CacheSection, Cache] | None = describe(self._model)
        self.specs: dict[CacheSection, CacheSpec] = {s: c.spec for s, c in self._caches.items()}
        self._gpu = next((cache._gpu for cache in self._caches.values()), None)
        self._agent = _start_agent(options)
        self._store: Store | None = None
        self._store_generation = 0
        self._completions = Completions()
        self._open: set[_OpenMove] = set()
        self._open_loads: dict[str, _OpenMove] = {}
        self._abandoned_before = 0
        self._loads = FinishedLoads()
        self._report = WorkerReport()
        self.metrics = MetricsRecorder()

    @property
    def address(self) -> str:
        return self._agent.address

    def start_loads(self, orders: StepOrders) -> None:
        if orders.model != self._model:
            self._model, self._caches = orders.model, None
        if orders.store is not None:
            self._connect(orders.store)
        for offer in orders.declines:
            self._decline(offer)
        for offer in orders.renewals if self._rank == 0 else ():
            self._renew(offer)
        for receive in orders.receives:
            unread = dict(receive.sources)
            self._start(receive, None, partial(self._receive, receive, unread))
            self._decline(RemoteOffer(receive.key, unread))
        for restore in orders.restores:
            self._start(restore, None, partial(self._restore, restore))

    def start_saves(self, orders: StepOrders) -> None:
        """Starts sends and puts. Call it after the step's kernels are queued on the stream."""
        for send in orders.sends:
            self._start(send, send.adapter, partial(self._send, send))
        for key in orders.recalls:
            for section in self.specs:
                self._agent.recall(f"{key}/{section.name}")
        for put in orders.puts:
            self._start(put, put.adapter, partial(self._put, put))

    def collect(self, finished_requests: Iterable[str]) -> FinishedLoads:
        """Cancels the loads of finished requests, and returns the loads that have ended."""
        for name in finished_requests:
            if (load := self._open_loads.get(name)) is not None:
                load.abandoned = True
                load.cancel()
        self._reap(timeout=0)
        loads, self._loads = self._loads, FinishedLoads()
        return loads

    def take_report(self) -> WorkerReport:
        report, self._report = self._report, WorkerReport()
        return report

    def drain(self, abandoned_before: int = 0) -> None:
        """Returns once nothing touches the cache. Puts finish, and all other moves are cancelled.

        Orders that arrive later are not started if their number is below `abandoned_before`.
        """
        self._abandoned_before = max(self._abandoned_before, abandoned_before)
        for move in self._open:
            if not isinstance(move.order, Put):
                move.abandoned = True
                move.cancel()
        while self._open:
            self._reap(timeout=None)

    def release_caches(self) -> None:
        """Call it before the engine unmaps its memory.

        The memory stays allocated while a peer maps it, and a peer hears of a dropped cache only
        with the next heartbeat. So the agent is replaced: peers then unmap at once, and the staging
        arenas are freed too. The new agent has another `address`, so that a receive of an earlier
        offer fails at once instead of waiting for a key that the agent has never heard of.
        """
        self.drain()
        self._caches = None
        self._agent.close()
        self._agent = _start_agent(self._options)

    def close(self) -> None:
        self._agent.close()
        if self._store is not None:
            self._store.close()

    def _start(
        self,
        order: MoveOrder,
        adapter: Adapter | None,
        start: Callable[[CacheSection, Span], Handle],
    ) -> None:
        move = _OpenMove(order, self._store_generation)
        move.abandoned = order.number < self._abandoned_before
        self._open.add(move)
        if isinstance(order, Receive | Restore):
            self._open_loads[order.request] = move
        try:
            if move.abandoned or not self._is_current(adapter):
                raise Cancelled("the cache was reset, or the weights or the adapter have changed")
            if self._caches is None:
                self._caches = self._describe(self._model)
            for span_spec in order.span_specs:
                if (cache := self._caches.get(span_spec.section)) is not None:
                    handle = start(
                        span_spec.section, cache.span(span_spec.blocks, span_spec.tokens)
                    )
                    move.handles.add(handle)
                    self._completions.add(handle, move)
        except Error as error:
            self._fail(move, error)
        if not move.handles:
            self._end(move)

    def _send(self, order: Send, section: CacheSection, span: Span) -> Handle:
        key = f"{order.key}/{section.name}"
        return self._agent.send(key, span, ttl=self._options.ttl, max_ttl=_MAX_OFFER_SECONDS)

    def _receive(
        self, order: Receive, unread: SourceAddresses, section: CacheSection, span: Span
    ) -> Handle:
        if section.name not in unread:
            raise Mismatch(
                f"decode needs cache group {section.name}, but prefill has "
                f"{', '.join(order.sources)}; do their attention back ends or drafts differ?"
            )
        key = f"{order.key}/{section.name}"
        handle = self._agent.receive(key, span, unread[section.name], receivers=self._ranks)
        del unread[section.name]
        return handle

    def _decline(self, offer: RemoteOffer) -> None:
        for section, addresses in offer.sources.items():
            with suppress(Error):  # The offer then stays open until it expires.
                self._agent.decline(f"{offer.key}/{section}", addresses, receivers=self._ranks)

    def _renew(self, offer: RemoteOffer) -> None:
        for section, addresses in offer.sources.items():
            with suppress(Error):  # The receive will fail for the same cause, and log it.
                self._agent.renew(f"{offer.key}/{section}", addresses)

    def _restore(self, order: Restore, _: CacheSection, span: Span) -> Handle:
        if order.hit is None:
            raise Cancelled("the store was lost or reset after the lookup")
        return self._connected().restore(order.hit, span)

    def _put(self, order: Put, _: CacheSection, span: Span) -> Handle:
        return self._connected().put(span, order.keys)

    def _connected(self) -> Store:
        if self._store is None:
            raise PeerLost("this rank has no connection to the store")
        return self._store

    def _connect(self, address: StoreAddress) -> None:
        old, self._store, self._store_generation = self._store, None, address.generation
        if old is not None:
            old.close()
        try:
            self._store = Store.connect(
                address.socket, timeout=self._options.timeout, gpu=self._gpu
            )
        except Error as error:
            logger.warning("kvferry cannot reach the store: %s", error)
            self._report.lost_store_generation = address.generation

    def _reap(self, timeout: float | None) -> None:
        for move, handle in self._completions.collect(timeout):
            move.handles.remove(handle)
            stats = handle.stats
            move.bytes += stats.bytes
            move.move_seconds = max(move.move_seconds, stats.move_seconds)
            move.total_seconds = max(move.total_seconds, stats.total_seconds)
            if isinstance(move.order, Receive) and stats.lane and handle.error is None:
                self.metrics.count("lane_bytes", stats.lane, stats.bytes)
            if (error := handle.error) is not None:
                self._fail(move, error)
            if not move.handles:
                self._end(move)

    def _fail(self, move: _OpenMove, error: Error) -> None:
        if move.error is None:
            move.error = error
            move.cancel()

    def _end(self, move: _OpenMove) -> None:
        self._open.remove(move)
        self._record(move)
        order, error = move.order, move.error
        if isinstance(order, Receive | Restore):
            del self._open_loads[order.request]
            self._loads.ended.add(order.request)
            if error is not None and not move.abandoned:
                self._loads.failed.add(order.request)
        else:
            self._report.ended[order.number] += 1
        if isinstance(order, Send) and isinstance(error, Timeout):
            self._report.expired.add(order.number)
        connection_failed = error is not None and not isinstance(error, InvalidArgument | Cancelled)
        if connection_failed and isinstance(order, Put | Restore):
            self._report.lost_store_generation = max(
                self._report.lost_store_generation, move.store_generation
            )

    def _record(self, move: _OpenMove) -> None:
        self.metrics.count("moves", move.kind)
        self.metrics.count("bytes", move.kind, move.bytes)
        self.metrics.count("seconds", move.kind, move.move_seconds)
        if move.error is None:
            self.metrics.observe("latency_seconds", move.kind, move.total_seconds)
            return
        self.metrics.count("failures", move.kind)
        if not move.abandoned:
            # A send is cancelled whenever decode's client hangs up.
            log = logger.info if isinstance(move.error, Cancelled) else logger.warning
            name = getattr(move.order, "request", move.order.number)
            log("kvferry's %s %r failed: %s", move.kind, name, move.error)
