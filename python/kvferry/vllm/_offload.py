"""The scheduler's side of the store: what to look up, restore and put."""

import math
import time
from dataclasses import dataclass, replace

from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.utils.math_utils import round_down, round_up
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .._engine.keys import RequestKeys
from .._engine.lookup import Lookup
from .._engine.orders import Orders, Place, Put, Report, Restore, Section, StoreAddress
from .._engine.store_link import StoreLink
from .._engine.windows import reachable_rows
from .._errors import InvalidArgument
from .._spec import CacheSpec
from ._context import tokens_of
from ._groups import is_state
from ._holds import Holds
from ._naming import Named
from ._optional import present
from ._shared import Shared, Tables

_PAGE_TOKENS = 256
_STATS_SECONDS = 0.25


@dataclass
class _Tracked:
    named: Named
    keys: RequestKeys
    stored: int = 0
    """The tokens that have been put, or found."""
    shared: int = 0
    """Where the prompt parts from one that the store has, so that others may part there too."""
    lookup: Lookup | None = None

    def keys_up_to(self, tokens: int) -> list[bytes]:
        return self.keys.up_to(tokens, lambda: tokens_of(self.named.request))

    def release(self) -> None:
        if self.lookup is not None:
            self.lookup.release()
            self.lookup = None


def _connect(shared: Shared) -> StoreLink:
    unit, states = shared.groups.page_rules()
    fitting = math.lcm(unit, states) if states else round_up(_PAGE_TOKENS, unit)
    link = StoreLink(shared.options, shared.ranks, fitting)
    page = link.page_tokens
    if page % unit or (states and states % page and page % states):
        link.close()
        raise InvalidArgument(
            f"the store's pages have {page} tokens, which does not fit this engine's blocks; "
            f"{fitting} would"
        )
    return link


class Offload:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._groups = shared, shared.groups
        self.link = _connect(shared)
        self._page_tokens = self.link.page_tokens
        self._lookahead: int = shared.config.num_hash_lookahead_tokens
        self._pool = self._groups.manager.block_pool
        self.holds = Holds(self._pool, len(shared.ranks))
        kinds = self._groups.layout.kv_cache_groups
        self._sections = [s for s in self._groups.sections if kinds[s.group].prefix_cacheable]
        self._states = [s for s in self._sections if is_state(kinds[s.group])]
        self._rows = [s for s in self._sections if s not in self._states]
        self._model = ""
        self._specs: list[CacheSpec] = []
        self._tracked: dict[str, _Tracked] = {}
        self._restores: list[Restore] = []
        self._restoring: dict[str, Lookup | None] = {}  # These outlast an abort.
        self._announced: StoreAddress | None = None
        self._record_at = 0.0

    def may_restore(self, request: Request) -> bool:
        return self._tokens_to_look_up(request) > 0

    def begin(self, named: Named) -> None:
        """Whenever a request is about to start, since its name may have changed."""
        name = named.request.request_id
        tracked = self._tracked.get(name)
        if tracked is not None and named.readable and tracked.keys.context == named.context:
            return
        self.finish(name)
        # A streaming session rewrites its tokens.
        if self._sections and named.readable and not named.request.resumable:
            keys = RequestKeys(named.context, self._page_tokens, self._lookahead)
            self._tracked[name] = _Tracked(named, keys)

    def found_tokens(self, request: Request, computed: int) -> int | None:
        """The length of a leased prefix; None until that is known."""
        tracked, tokens = self._tracked.get(request.request_id), self._tokens_to_look_up(request)
        if tracked is None or tokens <= computed:
            return 0
        if tracked.lookup is not None and tracked.lookup.is_old():
            tracked.release()
        if tracked.lookup is None:
            specs, timeout = self._specs_of(tracked.named), self._shared.options.lookup_timeout
            keys = tracked.keys_up_to(tokens)
            tracked.lookup = Lookup(self.link, specs, keys, timeout, self._shared.metrics)
        if not tracked.lookup.poll():
            return None
        tracked.shared = tracked.lookup.shared_tokens
        return tracked.lookup.tokens

    def disk_tokens(self, name: str) -> int:
        """Of a restore that has been ordered."""
        lookup = self._restoring.get(name)
        return 0 if lookup is None or lookup.hit is None else lookup.hit.disk_tokens

    def restore(self, name: str, tables: Tables, tokens: range) -> None:
        """vLLM may call this steps after the match, when the store has been reset."""
        lookup = None
        if (tracked := self._tracked.get(name)) is not None:
            lookup, tracked.lookup = tracked.lookup, None
        self._restoring[name] = lookup
        starts = {s: tokens.stop - (self._groups.window(s) or tokens.stop) for s in self._sections}
        places = self._groups.to_load(name, starts, tables, tokens)
        hit = None if lookup is None else lookup.hit
        self._restores.append(Restore(next(self._shared.numbers), places, name, hit))

    def pass_over(self, name: str) -> None:
        """The request goes on without a restore."""
        if (tracked := self._tracked.get(name)) is not None:
            tracked.release()

    def loaded(self, name: str, failed: bool) -> None:
        if (lookup := self._restoring.pop(name, None)) is None:
            return
        if not failed and (tracked := self._tracked.get(name)) is not None:
            tracked.stored = max(tracked.stored, lookup.tokens)
        lookup.release()

    def finish(self, name: str) -> None:
        if (tracked := self._tracked.pop(name, None)) is not None:
            tracked.release()

    def purge(self) -> None:
        """Removes the pages that this engine would find, now or after a restart."""
        for tracked in self._tracked.values():
            tracked.release()
            tracked.stored = 0
        naming = self._shared.naming
        self.link.purge({naming.identity.at_start, naming.model})

    def order(self, step: SchedulerOutput, orders: Orders) -> None:
        orders.restores, self._restores = self._restores, []
        if self.holds.oldest_seconds() > self._shared.options.lookup_timeout:
            self.link.probe()  # If it has stopped, further puts would only hold further blocks.
        if (address := self.link.address) != self._announced:
            orders.store = self._announced = address
        if not self.link.is_up():
            return
        for name, scheduled in step.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(name)) is not None and self._rows:
                computed = tracked.named.request.num_computed_tokens + scheduled
                self._put_rows(tracked, computed, orders)
        for name, states in present(step.kv_connector_block_state).boundary_state_offloads.items():
            if (tracked := self._tracked.get(name)) is not None:
                for group, block, tokens in states:
                    self._put_state(tracked, group, block, tokens, orders)

    def hear(self, report: Report) -> None:
        self.holds.hear(report.ended)
        if report.lost_store:
            self.link.probe(report.lost_store)
        if report.ended and not self.holds:  # The engine may now fall idle.
            self._record_at = 0

    def record(self) -> None:
        if (now := time.monotonic()) >= self._record_at:
            self._record_at = now + _STATS_SECONDS
            self.link.record(self._shared.metrics)

    def needs_steps(self) -> bool:
        return bool(self.holds) or self.link.address != self._announced

    def _tokens_to_look_up(self, request: Request) -> int:
        reusable = request.num_tokens - max(1, self._lookahead)
        return int(round_down(reusable, self._page_tokens))

    def _specs_of(self, named: Named) -> list[CacheSpec]:
        if self._model != named.context.model:
            self._model = named.context.model
            self._specs = list(
                {
                    self._as_read(section, spec)
                    for rank in self._shared.ranks
                    for section, spec in rank.specs.items()
                    if section in self._sections
                }
            )
        return self._specs

    def _as_read(self, section: Section, spec: CacheSpec) -> CacheSpec:
        window = self._groups.window(section)
        planes = tuple(replace(plane, window=window) for plane in spec.planes)
        return replace(spec, model=self._model, planes=planes)

    def _storable(self, request: Request, tokens: int) -> int:
        """Whole pages, and no draft token that may yet be rejected."""
        tokens = min(tokens, request.num_tokens - self._lookahead)
        if isinstance(params := request.kv_transfer_params, dict):
            cap = get_max_offload_tokens(params)
            tokens = tokens if cap is None else min(tokens, cap)
        return tokens - tokens % self._page_tokens

    def _put_rows(self, tracked: _Tracked, computed: int, orders: Orders) -> None:
        if computed < tracked.stored + self._page_tokens or not tracked.named.shareable:
            return
        request = tracked.named.request
        tokens = range(tracked.stored, self._storable(request, computed))
        if not tokens:
            return
        tables = self._groups.manager.get_block_ids(request.request_id)
        places = [
            place
            for section in self._rows
            for rows in self._worth_storing(tracked, section, tokens)
            for place in self._groups.held(request.request_id, [section], tables, rows)
            if place.tokens
        ]
        self._put(tracked, tokens.stop, places, orders)
        tracked.stored = tokens.stop

    def _worth_storing(self, tracked: _Tracked, section: Section, tokens: range) -> list[range]:
        """A window is stored where vLLM would keep it: before the likely ends of later hits."""
        if (window := self._groups.window(section)) is None:
            return [tokens]
        request, page = tracked.named.request, self._page_tokens
        prompt = request.num_prompt_tokens
        ends = (
            prompt - max(1, self._lookahead),  # The same prompt again.
            self._storable(request, prompt),  # A longer one.
            request.shared_prefix_boundary,
            tracked.shared,
        )
        interval = self._groups.layout.prefix_cache_retention_interval
        period = page if interval is None else math.lcm(interval, page)
        return reachable_rows(tokens, window, [round_down(end, page) for end in ends], period)

    def _put_state(
        self, tracked: _Tracked, group: int, block: int, tokens: int, orders: Orders
    ) -> None:
        request = tracked.named.request
        # Past the prompt, a state reaches its block only after the step's tokens are verified.
        whole = tokens == self._storable(request, min(tokens, request.num_prompt_tokens))
        is_there = self._pool.blocks[block].block_hash_num_tokens == tokens
        if whole and is_there and tracked.named.shareable:
            places = [Place(s, [block], range(tokens)) for s in self._states if s.group == group]
            self._put(tracked, tokens, places, orders)

    def _put(self, tracked: _Tracked, stop: int, places: list[Place], orders: Orders) -> None:
        if places:
            number = next(self._shared.numbers)
            self.holds.add(number, [b for place in places for b in self._groups.blocks_of(place)])
            orders.puts.append(Put(number, places, tracked.keys_up_to(stop), tracked.named.adapter))
