"""One request's hand-off on one of prefill's ranks."""

from contextlib import suppress
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric, StateType
from sglang.srt.disaggregation.common.conn import KVTransferError

from ..._cache import Span
from ..._engine.moves import Move
from ..._engine.offer import MAX_OFFER_SECONDS
from ..._errors import Cancelled, Error, InvalidArgument
from ..._handle import Handle
from .._requests import tokens_of
from .manager import PrefillManager
from .plan import Gate, Outcome, describe_prompt, key, segments, window_start


class Sender(BaseKVSender):
    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._group_is_named = req_has_disagg_prefill_dp_rank
        self._next_send_wait_event: Any = None  # SGLang sets it.
        self._move = Move("send")
        self._gate: Handle | None = None
        self._watch: Handle | None = None
        self._done: Handle | None = None
        self._pages = np.empty(0, np.int64)
        self._computed = self._sent_segments = self._outcome_row = self._retractions = 0
        self._has_sent_all = self._has_ended = False

    def open(self, request: Any) -> None:
        manager, room = self.kv_mgr, self.bootstrap_room
        rank, listing = manager.rank, manager.listing
        self._request, self._tokens = request, len(request.origin_input_ids)
        self._segments = segments(self._tokens, listing.segment_tokens)
        rank.begin_request(request)
        if (
            listing.follows_room
            and not self._group_is_named
            and room % listing.groups != rank.group
        ):
            problem = (
                f"it was routed to data-parallel rank {rank.group}, but decode looks for room "
                f"{room} at rank {room % listing.groups}; give decode its disagg_prefill_dp_rank"
            )
            self._move.fail(InvalidArgument(problem))
        elif rank.index == 0:
            gate = Gate(describe_prompt(request, tokens_of(request)), rank.adapters.key_of(request))
            try:
                self._watch = manager.agent.send(
                    key(room, "watch"), manager.token, ttl=MAX_OFFER_SECONDS, ready=False
                )
                if listing.stages > 1:
                    self._done = manager.agent.send(
                        key(room, "done"), manager.token, ttl=MAX_OFFER_SECONDS
                    )
                self._gate = manager.agent.send(
                    key(room, "gate", rank.group),
                    manager.token,
                    ttl=manager.bootstrap_seconds,
                    meta=gate.encode(),
                )
            except Error as error:
                self._move.fail(
                    InvalidArgument(f"each request needs a new bootstrap_room: {error}")
                )

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._outcome_row = aux_index or 0

    def send(
        self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int | None = None
    ) -> None:
        """Decode reads only what its own cache lacks, so the whole prompt is on offer."""
        request = self._request
        if not self._computed:
            self._retractions = request.retraction_count
        if (
            request.start_send_idx != self._computed
            or request.retraction_count != self._retractions
        ):
            self._move.fail(Cancelled("prefill has retracted the request, and freed its pages"))
        if self._move.error is not None:
            return
        self._pages = np.concatenate([self._pages, kv_indices])
        self._computed += num_kv_tokens or 0
        stream = self.kv_mgr.side_stream.after(self._next_send_wait_event)
        try:
            self._send_segments(stream)
            if self._computed == self._tokens:
                self._send_rest(state_indices, stream)
                self._has_sent_all = True
        except Error as error:
            self._move.fail(error)

    def poll(self) -> int:
        self._reap()
        if self._move.error is not None:
            return int(KVPoll.Failed)
        if self._gate is not None:
            return int(KVPoll.Bootstrapping)
        if self._has_sent_all and not self._move.handles:
            return int(KVPoll.Success)
        return int(KVPoll.Transferring if self._computed else KVPoll.WaitingForInput)

    def poll_pp_consensus(self) -> int:
        return self.poll()

    def poll_pp_release(self) -> int:
        """The first stage decides for all, so it waits until decode has read from all."""
        state = self.poll()
        is_reading = self._done is not None and not self._done.done()
        return int(KVPoll.Transferring) if state == KVPoll.Success and is_reading else state

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric(
            transfer_latency_s=self._move.move_seconds or None,
            transfer_total_bytes=self._move.bytes,
        )

    def failed_by_requested_abort(self) -> bool:
        return isinstance(self._move.error, Cancelled)

    def abort(self) -> None:
        self._move.fail(Cancelled("the request was aborted on prefill"))
        self._end()

    def failure_exception(self) -> None:
        is_elsewhere = self._move.error is None
        self._move.fail(Cancelled("it failed on another of prefill's ranks"))
        self._end()
        raise KVTransferError(self.bootstrap_room, str(self._move.error), is_elsewhere)

    def clear(self) -> None:
        self._end()

    def _offer(self, name: str, span: Span, stream: Any, meta: bytes | None = None) -> None:
        manager = self.kv_mgr
        handle = manager.agent.send(
            key(self.bootstrap_room, name),
            span,
            ttl=manager.waiting_seconds,
            stream=stream,
            meta=meta,
        )
        self._move.handles[handle] = span.bytes

    def _send_segments(self, stream: Any) -> None:
        cache = self.kv_mgr.caches.get("rows")
        for tokens in self._segments[self._sent_segments :]:
            if cache is None or tokens.stop > self._computed:
                return
            self._offer(f"rows/{self._sent_segments}", cache.span(self._pages, tokens), stream)
            self._sent_segments += 1

    def _send_rest(self, state_indices: Any, stream: Any) -> None:
        manager, tokens = self.kv_mgr, self._tokens
        rank, pools, caches = manager.rank, manager.pools, manager.caches
        if "window" in caches:
            start = window_start(tokens, pools.window, pools.page_size)
            pages = manager.state_table(state_indices, StateType.SWA)
            span = pools.span(caches["window"], pages, start, range(start, tokens))
            self._offer("window", span, stream)
        if "state" in caches:
            slot = manager.state_table(state_indices, StateType.MAMBA)
            self._offer("state", caches["state"].span(slot, tokens), stream)
        if manager.listing.has_outcome:
            reuses_stale = (
                rank.staleness.has_stale_entries and not rank.scheduler.tree_cache.disable
            )
            outcome = Outcome(rank.weights.name, reuses_stale or rank.is_stale(self._request))
            span = manager.outcome_cache.span([self._outcome_row], 1)
            self._offer("outcome", span, None, outcome.encode())

    def _reap(self) -> None:
        move, gate, watch = self._move, self._gate, self._watch
        if gate is not None and gate.done():
            self._gate = None
            if gate.error is not None or not gate.stats.bytes:
                move.fail(gate.error or Cancelled("the request was aborted on decode"))
        move.reap(self.kv_mgr.rank.metrics)
        if watch is not None and watch.done() and not self._has_ended:
            move.fail(watch.error or Cancelled("the request was aborted on decode"))

    def _end(self) -> None:
        """Returns once nothing reads the request's pages."""
        if self._has_ended:
            return
        self._has_ended, move, metrics = True, self._move, self.kv_mgr.rank.metrics
        for handle in filter(None, (self._gate, self._watch, self._done)):
            if move.error is None and handle is self._watch:
                with suppress(Error):
                    handle.ready()
            else:
                handle.cancel()
        move.cancel()  # After a success, only sends that decode has declined can be open.
        move.drain(metrics)
        move.record(metrics)
