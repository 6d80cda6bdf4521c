"""Carries out the scheduler's orders on one rank."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._cache import Cache, Span
from .._completions import Completions
from .._errors import Cancelled, Error, Mismatch, Timeout
from .._handle import Handle
from .._spec import CacheSpec
from . import logger
from .adapters import Adapter
from .admission import EarlyAdmission
from .metrics import MetricsRecorder
from .moves import OpenMove
from .offer import MAX_OFFER_SECONDS
from .options import ConnectorOptions, start_agent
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
    WorkerReport,
)
from .rank_store import RankStore


@dataclass
class FinishedLoads:
    """The requests whose receives and restores have ended."""

    ended: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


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
        gpu = next((c._gpu for c in self._caches.values() if c._gpu is not None), None)
        self._agent = start_agent(options, options.agent)
        self._store = RankStore(options, rank, gpu)
        self._completions = Completions()
        self._open: dict[int, OpenMove] = {}  # By the order's number.
        self._open_restores: list[OpenMove] = []  # Oldest first.
        self._open_loads: dict[str, OpenMove] = {}
        self._abandoned_before = 0
        self._loads = FinishedLoads()
        self._report = WorkerReport()
        self.metrics = MetricsRecorder()
        self.admission = EarlyAdmission()
        self.admits_early = False
        """An engine that sets this must have its steps wait for `admission`."""
        self.restore_stream: Any = None
        """An idle stream, if restores need not wait for the steps that are in flight."""
        self.current_stream: Callable[[], Any] = lambda: None
        """Set it if a GPU writes a cache in host memory, whose moves wait for no stream unasked."""

    @property
    def address(self) -> str:
        return self._agent.address

    def begin_step(self, orders: StepOrders) -> None:
        """Call it when the engine has prepared the step's blocks, before the model's kernels."""
        self.admission.note_step(orders.computes)
        if orders.model != self._model:
            self._model, self._caches = orders.model, None
        self._store.follow(orders, before_closing=self.admission.wait_until_ended)
        for send in orders.sends:
            if not send.ready:
                self._start(send, send.adapter, partial(self._send, send))
        for number in orders.cancels:
            if (move := self._open.get(number)) is not None:
                move.cancel()

    def start_restores(self, orders: StepOrders) -> None:
        for restore in orders.restores:
            is_unordered = self.restore_stream is not None and not orders.copies_blocks
            stream = self.restore_stream if is_unordered else self.current_stream()
            self._start(restore, None, partial(self._restore, restore, stream))

    def mark_layer_ready(self, orders: StepOrders, layer: int) -> None:
        """Call it when the kernels that write the layer's cache in this step are queued."""
        for number, tokens, by_layer in orders.progress:
            if by_layer:
                self._mark_ready(number, tokens, layer)

    def start_receives(self, orders: StepOrders) -> None:
        for offer in orders.declines:
            self._decline(offer)
        for offer in orders.renewals if self._rank == 0 else ():
            self._renew(offer)
        for receive in orders.receives:
            unread = dict(receive.sources)
            self._start(receive, None, partial(self._receive, receive, unread))
            self._decline(RemoteOffer(receive.key, unread))

    def start_saves(self, orders: StepOrders) -> None:
        """Starts sends and puts. Call it after the step's kernels are queued on the stream."""
        for send in orders.sends:
            if send.ready:
                self._start(send, send.adapter, partial(self._send, send))
        for number, tokens, _ in orders.progress:
            self._mark_ready(number, tokens, None)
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
        if self._open:
            self._reap(timeout=0)
        if self._open_restores and self.admits_early:
            for restore in self.admission.admit(self._open_restores):
                self._report_load(restore.request)
                self.metrics.count("restores_overlapped")
        loads, self._loads = self._loads, FinishedLoads()
        return loads

    def take_report(self) -> WorkerReport:
        report, self._report = self._report, WorkerReport()
        self._store.add_to_report(report)
        return report

    def drain(self, abandoned_before: int = 0) -> None:
        """Returns once nothing touches the cache. Cancels all but puts and admitted restores.

        Orders that arrive later are not started if their number is below `abandoned_before`.
        """
        self._abandoned_before = max(self._abandoned_before, abandoned_before)
        for move in self._open.values():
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
        self._agent = start_agent(self._options, self._options.agent)

    def close(self) -> None:
        self._agent.close()
        self._store.close()

    def _start(
        self,
        order: MoveOrder,
        adapter: Adapter | None,
        start: Callable[[CacheSection, Span], Handle],
    ) -> None:
        move = OpenMove(order, self._store.generation)
        move.abandoned = order.number < self._abandoned_before
        self._open[order.number] = move
        if isinstance(order, Restore):
            self._open_restores.append(move)
        if isinstance(order, Receive | Restore):
            self._open_loads[order.request] = move
        try:
            if move.abandoned or not self._is_current(adapter):
                raise Cancelled("the cache was reset, or the weights or the adapter have changed")
            if self._caches is None:
                self._caches = self._describe(self._model)
            for span_spec in order.span_specs:
                if (cache := self._caches.get(span_spec.section)) is not None:
                    span = cache.span(span_spec.blocks, span_spec.tokens)
                    handle = start(span_spec.section, span)
                    move.handles[handle] = span.bytes
                    self._completions.add(handle, move)
        except Error as error:
            move.fail(error)
        if not move.handles:
            self._end(move)

    def _send(self, order: Send, section: CacheSection, span: Span) -> Handle:
        key = f"{order.key}/{section.name}"
        ttl, stream = order.keep_seconds or self._options.ttl, self.current_stream()
        return self._agent.send(
            key, span, ttl=ttl, max_ttl=MAX_OFFER_SECONDS, ready=order.ready, stream=stream
        )

    def _mark_ready(self, number: int, tokens: int, layer: int | None) -> None:
        if (move := self._open.get(number)) is None:
            return
        assert isinstance(move.order, Send)
        if not self._is_current(move.order.adapter):
            return move.fail(Cancelled("the weights or the adapter have changed"))
        for handle in move.handles:
            handle.ready(layers=layer, tokens=tokens)

    def _receive(
        self, order: Receive, unread: SourceAddresses, section: CacheSection, span: Span
    ) -> Handle:
        if section.name not in unread:
            raise Mismatch(
                f"decode needs cache group {section.name}, but prefill has "
                f"{', '.join(order.sources)}; do their attention back ends or drafts differ?"
            )
        key, sources = f"{order.key}/{section.name}", unread[section.name]
        stream = self.current_stream()
        handle = self._agent.receive(key, span, sources, receivers=self._ranks, stream=stream)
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

    def _restore(self, order: Restore, stream: Any, _: CacheSection, span: Span) -> Handle:
        return self._store.restore(order.hits, span, stream)

    def _put(self, order: Put, _: CacheSection, span: Span) -> Handle:
        return self._store.put(span, order.keys, self.current_stream())

    def _reap(self, timeout: float | None) -> None:
        for move, handle in self._completions.collect(timeout):
            move.note_end(handle, self.metrics)
            if not move.handles:
                self._end(move)

    def _report_load(self, request: str, failed: bool = False) -> None:
        del self._open_loads[request]
        self._loads.ended.add(request)
        if failed:
            self._loads.failed.add(request)

    def _end(self, move: OpenMove) -> None:
        order, error = move.order, move.error
        del self._open[order.number]
        self._record(move)
        if isinstance(order, Receive | Restore) and not move.admitted:
            self._report_load(order.request, failed=error is not None and not move.abandoned)
        if isinstance(order, Restore):
            self._open_restores.remove(move)
            self.admission.note_end(move)
        if not isinstance(order, Receive):
            self._report.ended[order.number] += 1
        if isinstance(order, Send) and isinstance(error, Timeout):
            self._report.expired.add(order.number)
        if isinstance(order, Put | Restore):
            self._store.note_failure(error, move.store_generation)

    def _record(self, move: OpenMove) -> None:
        # A conversation's last turn is never asked for.
        may_fail = isinstance(move.order, Send) and bool(move.order.keep_seconds)
        move.record(self.metrics, may_fail)
        if move.error is not None and not (may_fail or move.abandoned):
            # A send is cancelled whenever decode's client hangs up.
            log = logger.info if isinstance(move.error, Cancelled) else logger.warning
            name = getattr(move.order, "request", move.order.number)
            log("kvferry's %s %r failed: %s", move.kind, name, move.error)
