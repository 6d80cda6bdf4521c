"""The scheduler's side of the store: what to look up, restore and put."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.utils.math_utils import round_down
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from .._engine.host_stores import HostStores
from .._engine.keys import RequestKeys
from .._engine.lookup import StoreLookup
from .._engine.orders import (
    CacheSection,
    Put,
    Restore,
    SpanSpec,
    StepOrders,
    WorkerReport,
)
from .._engine.paging import default_page_tokens, min_tokens
from .._engine.windows import reachable_rows
from .._spec import CacheSpec
from ._context import tokens_of
from ._groups import is_state
from ._holds import BlockHolds
from ._identity_tracker import RequestIdentity
from ._kv_events import KVEventSource
from ._optional import not_none
from ._shared_state import BlockTables, SharedState, tokens_at_end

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


def _connect(shared: SharedState, with_events: bool) -> HostStores:
    unit, states = shared.groups.page_rules()
    fitting = math.lcm(unit, states) if states else default_page_tokens(shared.options, unit)

    def fits(page: int) -> bool:
        return page % unit == 0 and (not states or states % page == 0 or page % states == 0)

    hosts = [rank.host for rank in shared.ranks]
    return HostStores(shared.options, hosts, fitting, fits, with_events)


class OffloadScheduler:
    """Looks up requests' prefixes, orders restores, and puts pages as they are computed."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._groups = shared, shared.groups
        with_events = self._groups.manager.block_pool.enable_kv_cache_events
        self.stores = _connect(shared, with_events)
        self.events = KVEventSource(self._groups, self.stores) if with_events else None
        self._min_tokens = min_tokens(shared.options, self._page_tokens)
        # A window's blocks may be gone by the time that several pages are complete.
        self._batches_puts = self._min_tokens > 1 and not self._groups.drops_old_tokens
        self._admits_early = any(rank.admits_early for rank in shared.ranks)
        self._lookahead: int = shared.config.num_hash_lookahead_tokens
        self._pool = self._groups.manager.block_pool
        self.holds = BlockHolds(self._groups.pools, len(shared.ranks))
        kinds = self._groups.layout.kv_cache_groups
        self._sections = [s for s in self._groups.sections if kinds[s.group].prefix_cacheable]
        self._states = [s for s in self._sections if is_state(kinds[s.group])]
        self._rows = [s for s in self._sections if s not in self._states]
        self._model = ""
        self._specs: dict[str, list[CacheSpec]] = {}
        self._tracked: dict[str, _TrackedRequest] = {}
        self._connecting: dict[str, Callable[[], bool]] = {}
        self._restores: list[Restore] = []
        self._puts: list[Put] = []
        # Entries stay until the restore ends, even after an abort.
        self._restoring: dict[str, StoreLookup | None] = {}
        self._record_at = 0.0

    @property
    def _page_tokens(self) -> int:
        """0 until the store has first been reached. No request is tracked before that."""
        return self.stores.page_tokens

    def add_request(self, request_id: str) -> None:
        if not self._page_tokens:
            self._connecting[request_id] = self.stores.try_first_connection()

    def is_connecting(self, request_id: str) -> bool:
        return request_id in self._connecting and self._connecting[request_id]()

    def remove_request(self, request: Request) -> None:
        self._connecting.pop(request.request_id, None)
        self._put_rest(request)
        self.finish_request(request.request_id)

    def may_restore(self, request: Request) -> bool:
        return not self._page_tokens or self._tokens_to_look_up(request) >= self._min_tokens

    def prepare_request(self, identity: RequestIdentity) -> None:
        """Call it whenever a request is about to start, since its identity may have changed."""
        request_id = identity.request.request_id
        tracked = self._tracked.get(request_id)
        if tracked is not None and identity.readable and tracked.keys.context == identity.context:
            return
        self.finish_request(request_id)
        # A streaming session rewrites its tokens.
        storable = identity.readable and not identity.request.resumable
        if self._page_tokens and self._sections and storable:
            keys = RequestKeys(identity.context, self._page_tokens, self._lookahead)
            self._tracked[request_id] = _TrackedRequest(identity, keys)

    def found_tokens(self, request: Request, computed: int) -> int | None:
        """Starts or polls the lookup. Returns the leased prefix's length, or None while pending."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            return 0
        if (tokens := self._tokens_to_look_up(request)) < computed + self._min_tokens:
            return 0
        if tracked.lookup is not None and tracked.lookup.lease_may_expire():
            tracked.release()
        if tracked.lookup is None:
            specs, timeout = self._specs_of(tracked.identity), self._shared.options.lookup_timeout
            keys = tracked.keys_up_to(tokens)
            tracked.lookup = StoreLookup(self.stores, specs, keys, timeout, self._shared.metrics)
        if not tracked.lookup.poll():
            return None
        tracked.shared_tokens = tracked.lookup.shared_tokens
        return tracked.lookup.tokens

    def hit_sources(self, request_id: str, tokens: int) -> dict[CacheHitSource, int]:
        """Where the last `tokens` tokens of the request's ordered restore came from."""
        lookup = self._restoring.get(request_id)
        hits = [] if lookup is None else lookup.hits.values()
        # Host memory evicts a prefix from its end, and the end is the part that is loaded.
        cluster = min(tokens, max((hit.cluster_tokens for hit in hits), default=0))
        disk = min(tokens - cluster, max((hit.disk_tokens for hit in hits), default=0))
        return {
            CacheHitSource.HOST: tokens - cluster - disk,
            CacheHitSource.DISK: disk,
            CacheHitSource.EXTERNAL_UNSPECIFIED: cluster,
        }

    def restore(self, request_id: str, tables: BlockTables, tokens: range) -> None:
        """Orders the restore. vLLM may call this steps after the match, even after a purge."""
        lookup = None
        if (tracked := self._tracked.get(request_id)) is not None:
            lookup, tracked.lookup = tracked.lookup, None
        self._restoring[request_id] = lookup
        starts = {s: tokens.stop - (self._groups.window(s) or tokens.stop) for s in self._sections}
        span_specs = self._groups.spans_to_load(request_id, starts, tables, tokens)
        hits = {} if lookup is None else lookup.hits
        if self.events is not None and tracked is not None and hits:
            keys = tracked.keys_up_to(tokens.stop)
            self.events.note_pages(tracked.identity.request, keys, 0, found=True)
        # An admitted request may end and free its blocks while the restore still writes them.
        number = self._hold(span_specs) if self._admits_early else next(self._shared.numbers)
        self._restores.append(Restore(number, span_specs, request_id, hits))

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

    def _put_rest(self, request: Request) -> None:
        """Puts the last pages of a request that is about to free its blocks."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or not self._batches_puts:
            return
        computed = tokens_at_end(request)
        if computed >= self._min_tokens and self._may_put():
            self._put_rows(tracked, computed)

    def finish_request(self, request_id: str) -> None:
        if (tracked := self._tracked.pop(request_id, None)) is not None:
            tracked.release()

    def release_blocks(self) -> None:
        """Call it only after the workers are drained."""
        self._puts = []
        self.holds.release_all()

    def purge(self) -> None:
        """Removes the pages that this engine would find, now or after a restart."""
        if self._shared.options.read_only:
            return
        for tracked in self._tracked.values():
            tracked.release()
            tracked.stored_tokens = 0
        identities = self._shared.identities
        self.stores.purge({identities.model_identity.at_start, identities.model})
        if self.events is not None:
            self.events.tracker.remove_all()

    def add_orders(self, step: SchedulerOutput, orders: StepOrders, alone: bool) -> None:
        """`alone` says that the engine has only one request, which is loading."""
        if self._restores:
            orders.restores = [replace(restore, alone=alone) for restore in self._restores]
            self._restores = []
        if self.holds.oldest_seconds() > self._shared.options.lookup_timeout:
            # If the store has stalled, more puts would only hold more blocks.
            self.stores.probe()
        self.stores.add_orders(orders)
        if self._may_put():
            self._put_computed(step)
        orders.puts, self._puts = self._puts, []

    def handle_report(self, report: WorkerReport) -> None:
        self.holds.handle_report(report.ended)
        self.stores.handle_report(report)
        if report.ended and self.events is not None:
            self.events.tracker.read_soon()
        if report.ended and not self.holds:  # Refresh the stats before the engine goes idle.
            self._record_at = 0

    def record_metrics(self) -> None:
        """Reading the store's stats takes its lock, so a busy engine does not do so every step."""
        now, metrics = time.monotonic(), self._shared.metrics
        metrics.set("store_up", int(self.stores.is_up()))
        if now >= self._record_at:
            self._record_at = now + _STATS_SECONDS
            self.stores.record_stats(metrics)

    def needs_steps(self) -> bool:
        has_events = self.events is not None and self.events.tracker.needs_steps()
        return bool(self.holds) or self.stores.needs_steps() or has_events

    def _may_put(self) -> bool:
        return self.stores.is_up() and not self._shared.options.read_only

    def _tokens_to_look_up(self, request: Request) -> int:
        reusable = request.num_tokens - max(1, self._lookahead)
        return int(round_down(reusable, self._page_tokens))

    def _specs_of(self, identity: RequestIdentity) -> dict[str, list[CacheSpec]]:
        """By host."""
        if self._model != identity.context.model:
            self._model, specs = identity.context.model, defaultdict(set)
            for rank in self._shared.ranks:
                for section in rank.specs.keys() & self._sections:
                    specs[rank.host].add(self._lookup_spec(section, rank.specs[section]))
            self._specs = {host: list(each) for host, each in specs.items()}
        return self._specs

    def _lookup_spec(self, section: CacheSection, spec: CacheSpec) -> CacheSpec:
        window = self._groups.window(section)
        planes = tuple(replace(plane, window=window) for plane in spec.planes)
        return replace(spec, model=self._model, planes=planes)

    def _storable(self, request: Request, tokens: int) -> int:
        """Rounds `tokens` down to whole pages, without draft tokens that may yet be rejected."""
        tokens = min(tokens, request.num_tokens - self._lookahead)
        if self._shared.options.prompts_only:
            tokens = min(tokens, request.num_prompt_tokens)
        if isinstance(params := request.kv_transfer_params, dict):
            cap = get_max_offload_tokens(params)
            tokens = tokens if cap is None else min(tokens, cap)
        return tokens - tokens % self._page_tokens

    def _put_computed(self, step: SchedulerOutput) -> None:
        put_tokens = self._min_tokens if self._batches_puts else self._page_tokens
        for request_id, scheduled in step.num_scheduled_tokens.items() if self._rows else ():
            if (tracked := self._tracked.get(request_id)) is not None:
                computed = tracked.identity.request.num_computed_tokens + scheduled
                if computed >= tracked.stored_tokens + put_tokens:
                    self._put_rows(tracked, computed)
        for request_id, states in not_none(
            step.kv_connector_block_state
        ).boundary_state_offloads.items():
            if (tracked := self._tracked.get(request_id)) is not None:
                for group, block, tokens in states:
                    self._put_state(tracked, group, block, tokens)

    def _put_rows(self, tracked: _TrackedRequest, computed: int) -> None:
        if not tracked.identity.shareable:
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
        self._put(tracked, tokens.stop, span_specs)
        if self.events is not None:
            keys, first = tracked.keys_up_to(tokens.stop), tokens.start // self._page_tokens
            self.events.note_pages(request, keys, first, found=False)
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

    def _put_state(self, tracked: _TrackedRequest, group: int, block: int, tokens: int) -> None:
        request = tracked.identity.request
        # Past the prompt, a state reaches its block only after the step's tokens are verified.
        whole = tokens == self._storable(request, min(tokens, request.num_prompt_tokens))
        is_there = self._pool.blocks[block].block_hash_num_tokens == tokens
        if whole and is_there and tracked.identity.shareable:
            span_specs = [
                SpanSpec(s, [block], range(tokens)) for s in self._states if s.group == group
            ]
            self._put(tracked, tokens, span_specs)

    def _put(self, tracked: _TrackedRequest, stop: int, span_specs: list[SpanSpec]) -> None:
        if span_specs:
            keys, adapter = tracked.keys_up_to(stop), tracked.identity.adapter
            self._puts.append(Put(self._hold(span_specs), span_specs, keys, adapter))

    def _hold(self, span_specs: list[SpanSpec]) -> int:
        """Holds the spans' blocks for a new order, and returns that order's number."""
        number = next(self._shared.numbers)
        self.holds.add(number, self._groups.blocks_of(span_specs))
        return number
