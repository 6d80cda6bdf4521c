"""The scheduler's side of the store: what to look up, restore and put."""

import math
import time
from dataclasses import dataclass, replace

from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.utils.math_utils import round_down, round_up
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .._engine.keys import RequestKeys
from .._engine.lookup import StoreLookup
from .._engine.orders import (
    CacheSection,
    Put,
    Restore,
    SpanSpec,
    StepOrders,
    StoreAddress,
    WorkerReport,
)
from .._engine.store_connection import StoreConnection
from .._engine.windows import reachable_rows
from .._errors import InvalidArgument
from .._spec import CacheSpec
from ._context import tokens_of
from ._groups import is_state
from ._holds import BlockHolds
from ._identity_tracker import RequestIdentity
from ._optional import not_none
from ._shared_state import BlockTables, SharedState

_PAGE_TOKENS = 256
_STATS_SECONDS = 0.25


@dataclass
class _TrackedRequest:
    identity: RequestIdentity
    keys: RequestKeys
    stored_tokens: int = 0
    """The length of the prefix that has been put, or found in the store."""
    shared_tokens: int = 0
    """Where the prompt diverges from a stored one. Later prompts may diverge there too."""
    lookup: StoreLookup | None = None

    def keys_up_to(self, tokens: int) -> list[bytes]:
        return self.keys.up_to(tokens, lambda: tokens_of(self.identity.request))

    def release(self) -> None:
        if self.lookup is not None:
            self.lookup.release()
            self.lookup = None


def _connect(shared: SharedState) -> StoreConnection:
    unit, states = shared.groups.page_rules()
    fitting = math.lcm(unit, states) if states else round_up(_PAGE_TOKENS, unit)
    connection = StoreConnection(shared.options, shared.ranks, fitting)
    page = connection.page_tokens
    if page % unit or (states and states % page and page % states):
        connection.close()
        raise InvalidArgument(
            f"the store's pages have {page} tokens, which does not fit this engine's blocks; "
            f"{fitting} would"
        )
    return connection


class OffloadScheduler:
    """Looks up requests' prefixes, orders restores, and puts pages as they are computed."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._groups = shared, shared.groups
        self.connection = _connect(shared)
        self._page_tokens = self.connection.page_tokens
        self._lookahead: int = shared.config.num_hash_lookahead_tokens
        self._pool = self._groups.manager.block_pool
        self.holds = BlockHolds(self._pool, len(shared.ranks))
        kinds = self._groups.layout.kv_cache_groups
        self._sections = [s for s in self._groups.sections if kinds[s.group].prefix_cacheable]
        self._states = [s for s in self._sections if is_state(kinds[s.group])]
        self._rows = [s for s in self._sections if s not in self._states]
        self._model = ""
        self._specs: list[CacheSpec] = []
        self._tracked: dict[str, _TrackedRequest] = {}
        self._restores: list[Restore] = []
        # Entries stay until the restore ends, even after an abort.
        self._restoring: dict[str, StoreLookup | None] = {}
        self._announced: StoreAddress | None = None
        self._record_at = 0.0

    def may_restore(self, request: Request) -> bool:
        return self._tokens_to_look_up(request) > 0

    def prepare_request(self, identity: RequestIdentity) -> None:
        """Call it whenever a request is about to start, since its identity may have changed."""
        request_id = identity.request.request_id
        tracked = self._tracked.get(request_id)
        if tracked is not None and identity.readable and tracked.keys.context == identity.context:
            return
        self.finish_request(request_id)
        # A streaming session rewrites its tokens.
        if self._sections and identity.readable and not identity.request.resumable:
            keys = RequestKeys(identity.context, self._page_tokens, self._lookahead)
            self._tracked[request_id] = _TrackedRequest(identity, keys)

    def found_tokens(self, request: Request, computed: int) -> int | None:
        """Starts or polls the lookup. Returns the leased prefix's length, or None while pending."""
        tracked, tokens = self._tracked.get(request.request_id), self._tokens_to_look_up(request)
        if tracked is None or tokens <= computed:
            return 0
        if tracked.lookup is not None and tracked.lookup.lease_may_expire():
            tracked.release()
        if tracked.lookup is None:
            specs, timeout = self._specs_of(tracked.identity), self._shared.options.lookup_timeout
            keys = tracked.keys_up_to(tokens)
            tracked.lookup = StoreLookup(
                self.connection, specs, keys, timeout, self._shared.metrics
            )
        if not tracked.lookup.poll():
            return None
        tracked.shared_tokens = tracked.lookup.shared_tokens
        return tracked.lookup.tokens

    def disk_tokens(self, request_id: str) -> int:
        """How many tokens of the request's ordered restore came from disk."""
        lookup = self._restoring.get(request_id)
        return 0 if lookup is None or lookup.hit is None else lookup.hit.disk_tokens

    def restore(self, request_id: str, tables: BlockTables, tokens: range) -> None:
        """Orders the restore. vLLM may call this steps after the match, even after a purge."""
        lookup = None
        if (tracked := self._tracked.get(request_id)) is not None:
            lookup, tracked.lookup = tracked.lookup, None
        self._restoring[request_id] = lookup
        starts = {s: tokens.stop - (self._groups.window(s) or tokens.stop) for s in self._sections}
        span_specs = self._groups.spans_to_load(request_id, starts, tables, tokens)
        hit = None if lookup is None else lookup.hit
        self._restores.append(Restore(next(self._shared.numbers), span_specs, request_id, hit))

    def skip_load(self, request_id: str) -> None:
        """Releases the lookup of a request that continues without a restore."""
        if (tracked := self._tracked.get(request_id)) is not None:
            tracked.release()

    def on_load_finished(self, request_id: str, failed: bool) -> None:
        if (lookup := self._restoring.pop(request_id, None)) is None:
            return
        if not failed and (tracked := self._tracked.get(request_id)) is not None:
            tracked.stored_tokens = max(tracked.stored_tokens, lookup.tokens)
        lookup.release()

    def finish_request(self, request_id: str) -> None:
        if (tracked := self._tracked.pop(request_id, None)) is not None:
            tracked.release()

    def purge(self) -> None:
        """Removes the pages that this engine would find, now or after a restart."""
        for tracked in self._tracked.values():
            tracked.release()
            tracked.stored_tokens = 0
        identities = self._shared.identities
        self.connection.purge({identities.model_identity.at_start, identities.model})

    def add_orders(self, step: SchedulerOutput, orders: StepOrders) -> None:
        orders.restores, self._restores = self._restores, []
        if self.holds.oldest_seconds() > self._shared.options.lookup_timeout:
            # If the store has stalled, more puts would only hold more blocks.
            self.connection.probe()
        if (address := self.connection.address) != self._announced:
            orders.store = self._announced = address
        if not self.connection.is_up():
            return
        for request_id, scheduled in step.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(request_id)) is not None and self._rows:
                computed = tracked.identity.request.num_computed_tokens + scheduled
                self._put_rows(tracked, computed, orders)
        for request_id, states in not_none(
            step.kv_connector_block_state
        ).boundary_state_offloads.items():
            if (tracked := self._tracked.get(request_id)) is not None:
                for group, block, tokens in states:
                    self._put_state(tracked, group, block, tokens, orders)

    def handle_report(self, report: WorkerReport) -> None:
        self.holds.handle_report(report.ended)
        if report.lost_store_generation:
            self.connection.probe(report.lost_store_generation)
        if report.ended and not self.holds:  # Refresh the stats before the engine goes idle.
            self._record_at = 0

    def record_metrics(self) -> None:
        """Reading the store's stats takes its lock, so a busy engine does not do so every step."""
        now, metrics = time.monotonic(), self._shared.metrics
        self.connection.record_health(metrics)
        if now >= self._record_at:
            self._record_at = now + _STATS_SECONDS
            self.connection.record_stats(metrics)

    def needs_steps(self) -> bool:
        return bool(self.holds) or self.connection.address != self._announced

    def _tokens_to_look_up(self, request: Request) -> int:
        reusable = request.num_tokens - max(1, self._lookahead)
        return int(round_down(reusable, self._page_tokens))

    def _specs_of(self, identity: RequestIdentity) -> list[CacheSpec]:
        if self._model != identity.context.model:
            self._model = identity.context.model
            self._specs = list(
                {
                    self._lookup_spec(section, spec)
                    for rank in self._shared.ranks
                    for section, spec in rank.specs.items()
                    if section in self._sections
                }
            )
        return self._specs

    def _lookup_spec(self, section: CacheSection, spec: CacheSpec) -> CacheSpec:
        window = self._groups.window(section)
        planes = tuple(replace(plane, window=window) for plane in spec.planes)
        return replace(spec, model=self._model, planes=planes)

    def _storable(self, request: Request, tokens: int) -> int:
        """Rounds `tokens` down to whole pages, without draft tokens that may yet be rejected."""
        tokens = min(tokens, request.num_tokens - self._lookahead)
        if isinstance(params := request.kv_transfer_params, dict):
            cap = get_max_offload_tokens(params)
            tokens = tokens if cap is None else min(tokens, cap)
        return tokens - tokens % self._page_tokens

    def _put_rows(self, tracked: _TrackedRequest, computed: int, orders: StepOrders) -> None:
        if computed < tracked.stored_tokens + self._page_tokens or not tracked.identity.shareable:
            return
        request = tracked.identity.request
        tokens = range(tracked.stored_tokens, self._storable(request, computed))
        if not tokens:
            return
        tables = self._groups.manager.get_block_ids(request.request_id)
        span_specs = [
            span_spec
            for section in self._rows
            for rows in self._worth_storing(tracked, section, tokens)
            for span_spec in self._groups.held_spans(request.request_id, [section], tables, rows)
            if span_spec.tokens
        ]
        self._put(tracked, tokens.stop, span_specs, orders)
        tracked.stored_tokens = tokens.stop

    def _worth_storing(
        self, tracked: _TrackedRequest, section: CacheSection, tokens: range
    ) -> list[range]:
        """All of `tokens`, or for a window only the rows before the likely ends of later hits."""
        if (window := self._groups.window(section)) is None:
            return [tokens]
        request, page = tracked.identity.request, self._page_tokens
        prompt = request.num_prompt_tokens
        ends = (
            prompt - max(1, self._lookahead),  # The same prompt again.
            self._storable(request, prompt),  # A longer prompt.
            request.shared_prefix_boundary,
            tracked.shared_tokens,
        )
        interval = self._groups.layout.prefix_cache_retention_interval
        period = page if interval is None else math.lcm(interval, page)
        return reachable_rows(tokens, window, [round_down(end, page) for end in ends], period)

    def _put_state(
        self, tracked: _TrackedRequest, group: int, block: int, tokens: int, orders: StepOrders
    ) -> None:
        request = tracked.identity.request
        # Past the prompt, a state reaches its block only after the step's tokens are verified.
        whole = tokens == self._storable(request, min(tokens, request.num_prompt_tokens))
        is_there = self._pool.blocks[block].block_hash_num_tokens == tokens
        if whole and is_there and tracked.identity.shareable:
            span_specs = [
                SpanSpec(s, [block], range(tokens)) for s in self._states if s.group == group
            ]
            self._put(tracked, tokens, span_specs, orders)

    def _put(
        self, tracked: _TrackedRequest, stop: int, span_specs: list[SpanSpec], orders: StepOrders
    ) -> None:
        if span_specs:
            number = next(self._shared.numbers)
            self.holds.add(
                number, [b for span_spec in span_specs for b in self._groups.blocks_of(span_spec)]
            )
            orders.puts.append(
                Put(number, span_specs, tracked.keys_up_to(stop), tracked.identity.adapter)
            )
