"""One request's hand-off on one of decode's ranks."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll, StateType
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import pre_alloc_fill_len

from ..._cache import Span
from ..._engine.moves import Move
from ..._engine.offer import MAX_OFFER_SECONDS
from ..._errors import Cancelled, Error, Mismatch, PeerLost
from ..._handle import Handle
from .._requests import tokens_of
from .directory import PrefillGroups, PrefillRank
from .manager import DecodeManager
from .plan import Gate, Outcome, describe_prompt, key, later_room, segments, window_start

Group = list[PrefillRank]


@dataclass(frozen=True)
class _Destination:
    pages: Any
    """From the page of `first_token` on."""
    first_token: int
    """Decode's own cache has the tokens before it."""
    state_indices: Any
    outcome_row: int


class Receiver(BaseKVReceiver):
    """All receives are posted at once, so the transfer goes on without decode's scheduler."""

    require_staging = abort_notified = False

    def __init__(self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr, self._server, self.bootstrap_room = mgr, bootstrap_addr, bootstrap_room
        self.conclude_state: int | None = None
        self._directory = mgr.find_prefill(bootstrap_addr)
        self._may_retry = self._directory.done()
        self._destination: _Destination | None = None
        self._recompute_error: Error | None = None
        self._has_ended = False
        self._reset()

    def _reset(self) -> None:
        self._move = Move("receive")
        self._gates: dict[Handle, Group] | None = None
        self._has_passed_gate = False
        self._watch: Handle | None = None
        self._outcome: Handle | None = None
        self._first_stage: str | None = None

    def open(self, request: Any, is_recompute: bool) -> None:
        rank = self.kv_mgr.rank
        request.kvferry_attempt = getattr(request, "kvferry_attempt", 0) + is_recompute
        self._request = request
        self._room = later_room(self.bootstrap_room, request.kvferry_attempt)
        self._tokens: int = pre_alloc_fill_len(request)
        prompt = describe_prompt(request, tokens_of(request)[: self._tokens])
        self._expected = Gate(prompt, rank.adapters.key_of(request))
        self._first_model = rank.weights.name
        rank.begin_request(request)

    def init(self, prefill_dp_rank: int) -> None:
        pass

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        row = aux_index or 0
        self._destination = _Destination(kv_indices, decode_prefix_len or 0, state_indices, row)
        self.poll()

    def poll(self) -> int:
        if self.conclude_state is None:
            try:
                state = self._advance()
            except Error as error:
                if self._retries(error):
                    return int(KVPoll.Transferring)
                self._move.fail(error)
                state = KVPoll.Failed
            if state not in (KVPoll.Success, KVPoll.Failed):
                return int(state)
            self.conclude_state = int(state)
            self._end()
        return self.conclude_state

    def abort(self) -> None:
        self._move.fail(Cancelled("the request was aborted on decode"))
        self.conclude_state = int(KVPoll.Failed)
        self._end()

    def failure_exception(self) -> None:
        is_elsewhere = self._move.error is None
        self._move.fail(Cancelled("it failed on another of decode's ranks"))
        self.abort()
        raise KVTransferError(self.bootstrap_room, str(self._move.error), is_elsewhere)

    def clear(self) -> None:
        if self.conclude_state is None:
            self.abort()

    def recompute_request(self, payload: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The URL and the body that make prefill compute this request again."""
        request, port = self._request, self._http_port
        own: dict[str, Any] = {"bootstrap_room": self._room}
        if request.lora_id is not None:
            own["lora_path"] = self.kv_mgr.rank.adapters.name_of(request.lora_id)
            own["extra_key"] = payload["extra_key"].removesuffix(request.lora_id) or None
        return f"http://{self._server.rpartition(':')[0]}:{port}/generate", payload | own

    def note_recompute_failure(self, cause: Exception) -> None:
        """Any thread may call it."""
        self._recompute_error = PeerLost(f"prefill did not compute the request again: {cause}")

    def _advance(self) -> Any:
        if not self._directory.done():
            return KVPoll.Bootstrapping if self._destination is None else KVPoll.Transferring
        groups = self._directory.result()
        self._http_port = groups[0][0].http_port
        if self._destination is None:
            return KVPoll.WaitingForInput
        if self._gates is None:
            self._ask_for_gates(self._candidates(groups))
        if not self._has_passed_gate:
            self._check_gates()
        self._move.reap(self.kv_mgr.rank.metrics)
        if self._has_passed_gate and not self._move.handles and self._move.error is None:
            self._accept()
            return KVPoll.Success
        watch_error = None if self._watch is None else self._watch.error
        if error := self._move.error or watch_error or self._recompute_error:
            raise error
        return KVPoll.Transferring

    def _retries(self, error: Error) -> bool:
        """A prefill engine that has restarted since its directory was read has other agents."""
        if not (isinstance(error, PeerLost) and self._may_retry) or self._has_passed_gate:
            return False
        self._move.fail(error)
        self._stop_receives()
        self._reset()
        self._directory = self.kv_mgr.find_prefill(self._server, outdated=self._directory)
        self._may_retry = False
        return True

    def _candidates(self, groups: PrefillGroups) -> PrefillGroups:
        """Those of prefill's data-parallel groups that may have the request."""
        named = self._request.disagg_prefill_dp_rank
        if named is None:
            return [groups[self._room % len(groups)]] if groups[0][0].follows_room else groups
        if not 0 <= named < len(groups):
            raise Mismatch(
                f"disagg_prefill_dp_rank is {named}, but prefill has {len(groups)} ranks"
            )
        return [groups[named]]

    def _receive(self, name: str, span: Span, sources: list[str], seconds: float) -> Handle:
        manager = self.kv_mgr
        return manager.agent.receive(
            key(self._room, name),
            span,
            sources,
            receivers=manager.rank.group_size,
            wait_for_send=seconds,
            may_stage=name.partition("/")[0] not in manager.caches,  # Messages are in host memory.
        )

    def _decline(self, name: str, sources: list[str]) -> None:
        manager = self.kv_mgr
        with suppress(Error):  # The send then expires.
            manager.agent.decline(key(self._room, name), sources, receivers=manager.rank.group_size)

    def _ask_for_gates(self, candidates: PrefillGroups) -> None:
        manager, self._gates = self.kv_mgr, {}
        if len(candidates) == 1:
            self._ask_for_cache(candidates[0])
        for group in candidates:
            name, first = f"gate/{group[0].group}", [group[0].address]
            self._gates[self._receive(name, manager.token, first, manager.bootstrap_seconds)] = (
                group
            )

    def _check_gates(self) -> None:
        assert self._gates is not None
        if (gate := next((handle for handle in self._gates if handle.done()), None)) is None:
            return
        if gate.error is not None:
            raise gate.error
        self._has_passed_gate = True
        for other in self._gates:
            other.cancel()
        if self._watch is None:
            self._ask_for_cache(self._gates[gate])
        found, expected = Gate.decode(gate.meta), self._expected
        if found.prompt != expected.prompt:
            self._refuse("prompt", f"a prompt of {found.prompt}", expected.prompt)
        if found.adapter is None or found.adapter != expected.adapter:
            self._refuse("identity", f"adapter {found.adapter!r}", repr(expected.adapter))

    def _ask_for_cache(self, group: Group) -> None:
        manager, destination = self.kv_mgr, self._destination
        assert destination is not None
        # The watch ends if prefill gives up or dies, so the rest may wait as long as prefill takes.
        self._watch = self._receive("watch", manager.token, [group[0].address], MAX_OFFER_SECONDS)
        self._first_stage = group[0].address if group[0].stages > 1 else None
        for name, span in self._spans(group[0], destination).items():
            section = name.partition("/")[0]
            sources = [rank.address for rank in group if section in rank.sections]
            if span is not None and not sources:
                raise Mismatch(f"decode keeps a {section} cache, and prefill keeps none")
            if span is not None:
                self._move.handles[self._receive(name, span, sources, MAX_OFFER_SECONDS)] = (
                    span.bytes
                )
            elif sources:
                self._decline(name, sources)
        span = manager.outcome_cache.span([destination.outcome_row], 1)
        source = [rank.address for rank in group if rank.has_outcome]
        self._outcome = self._receive("outcome", span, source, MAX_OFFER_SECONDS)
        self._move.handles[self._outcome] = span.bytes

    def _spans(self, prefill: PrefillRank, into: _Destination) -> dict[str, Span | None]:
        """By the name of everything that prefill may send; None if this rank does not need it."""
        manager, tokens, first = self.kv_mgr, self._tokens, into.first_token
        pools, caches = manager.pools, manager.caches
        spans: dict[str, Span | None] = {"window": None, "state": None}
        for number, segment in enumerate(segments(tokens, prefill.segment_tokens)):
            needed = range(max(segment.start, first), segment.stop)
            is_needed = needed and "rows" in caches
            span = pools.span(caches["rows"], into.pages, first, needed) if is_needed else None
            spans[f"rows/{number}"] = span
        if "window" in caches and first < tokens:
            kept = max(first, window_start(tokens, pools.window, pools.page_size))
            start = max(kept, window_start(tokens, pools.window, prefill.page_size))
            if (
                prefill.page_size % pools.page_size
                and not manager.rank.scheduler.tree_cache.disable
            ):
                raise Mismatch(
                    f"decode's radix cache keeps windows in whole pages of {pools.page_size} "
                    f"tokens, which prefill's pages of {prefill.page_size} may not fill"
                )
            pages = manager.state_table(into.state_indices, StateType.SWA)
            spans["window"] = pools.span(caches["window"], pages, kept, range(start, tokens))
        if "state" in caches:
            slot = manager.state_table(into.state_indices, StateType.MAMBA)
            spans["state"] = caches["state"].span(slot, tokens)
        return spans

    def _accept(self) -> None:
        assert self._outcome is not None and self._destination is not None
        manager, outcome = self.kv_mgr, Outcome.decode(self._outcome.meta)
        model = manager.rank.weights.name
        # A request that was under way during an update goes on, as it would in a single engine.
        if outcome.model not in (model, self._first_model):
            self._refuse("identity", f"model identity {outcome.model}", model)
        self._request.kvferry_provenance.is_stale |= outcome.is_stale or outcome.model != model
        manager.buffers.bootstrap_room[self._destination.outcome_row, 0] = self.bootstrap_room

    def _refuse(self, reason: str, theirs: str, ours: str) -> None:
        self.kv_mgr.rank.metrics.count("offers_refused", reason)
        raise Mismatch(f"prefill has {theirs} in this room, and decode has {ours}")

    def _stop_receives(self) -> None:
        if self._move.error is not None:  # After a success, prefill ends the watch.
            for handle in filter(None, (*(self._gates or ()), self._watch)):
                handle.cancel()
        self._move.drain(self.kv_mgr.rank.metrics)

    def _end(self) -> None:
        """Returns once nothing writes the request's pages, and tells prefill."""
        if self._has_ended:
            return
        self._has_ended = True
        self._stop_receives()
        self._move.record(self.kv_mgr.rank.metrics)
        if self._first_stage is not None:
            self._decline("done", [self._first_stage])
        if self._watch is None or not self._gates:
            self._directory.add_done_callback(self._decline_gates)

    def _decline_gates(self, directory: Future[PrefillGroups]) -> None:
        with suppress(Error):
            for group in self._candidates(directory.result()):
                for name in (f"gate/{group[0].group}", "watch"):
                    self._decline(name, [group[0].address])
