"""The scheduler's side of the store: what to look up, restore and put."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_max_offload_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .._errors import Error
from .._spec import CacheSpec
from .._store import Hit
from ._groups import Groups, is_state
from ._identity import PageKeys
from ._messages import Orders, Place, Put, Rank, Report, Restore
from ._store_link import StoreLink

# A lookup in memory takes far less. One that takes longer is picked up in a later step.
_PATIENCE_SECONDS = 0.002
_LEASE_SECONDS = 120


@dataclass
class _Tracked:
    request: Request
    keys: PageKeys
    stored: int = 0
    """The tokens that have been put, or found."""
    lookup: Future[Hit] | None = None
    looked_up_at: float = 0
    may_restore: bool = True


@dataclass
class _OpenPut:
    blocks: list[Any]
    ranks: int
    """How many have yet to report."""


def _windowed(spec: CacheSpec, tokens: int | None) -> CacheSpec:
    return replace(spec, planes=tuple(replace(plane, window=tokens) for plane in spec.planes))


class Offload:
    def __init__(
        self, config: VllmConfig, link: StoreLink, groups: Groups, ranks: Sequence[Rank]
    ) -> None:
        self._link, self._groups, self._ranks = link, groups, len(ranks)
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._pool = groups.manager.block_pool
        kinds = groups.layout.kv_cache_groups
        self._sections = [s for s in groups.sections if kinds[s.group].prefix_cacheable]
        self._states = [s for s in self._sections if is_state(kinds[s.group])]
        self._rows = [s for s in self._sections if s not in self._states]
        # All of a window's rows are put, but a hit needs only the last.
        specs = [(s, spec) for r in ranks for s, spec in r.specs.items() if s in self._sections]
        self._specs = list({_windowed(spec, groups.window(s)) for s, spec in specs})
        self._salt = b""
        self._tracked: dict[str, _Tracked] = {}
        self._restores: list[Restore] = []
        self._restoring: dict[str, Future[Hit] | None] = {}  # These outlast an abort.
        self._puts: dict[int, _OpenPut] = {}
        self._numbers = count()

    def admit(self, request: Request) -> None:
        if self._sections and not request.resumable:  # A streaming session rewrites its tokens.
            keys = PageKeys(request, self._link.page_tokens, self._lookahead, self._salt)
            self._tracked[request.request_id] = _Tracked(request, keys)

    def found_tokens(self, request: Request, computed: int) -> int | None:
        """The length of a leased prefix; None until that is known."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or not tracked.may_restore or not self._link.is_up():
            return 0
        if time.monotonic() - tracked.looked_up_at > _LEASE_SECONDS / 2 and (
            tracked.lookup is None or tracked.lookup.done()
        ):
            self._release(tracked)
        if tracked.lookup is None:
            keys = tracked.keys.up_to(request.num_tokens - max(1, self._lookahead))
            if len(keys) * self._link.page_tokens <= computed:
                return 0
            specs, tracked.looked_up_at = self._specs, time.monotonic()
            tracked.lookup = self._link.call(lambda s: s.lookup(specs, keys, ttl=_LEASE_SECONDS))
            wait([tracked.lookup], _PATIENCE_SECONDS)
        if not tracked.lookup.done():
            return None
        try:
            return tracked.lookup.result().tokens
        except Error as error:
            self._lose(error)
            return 0

    def restore(self, name: str, tables: Sequence[Sequence[int]], tokens: range) -> None:
        """vLLM may call this steps after the match, when the store has been lost or reset."""
        lookup = None
        if (tracked := self._tracked.get(name)) is not None:
            lookup, tracked.lookup = tracked.lookup, None
        self._restoring[name] = lookup
        starts = {s: tokens.stop - (self._groups.window(s) or tokens.stop) for s in self._sections}
        places = self._groups.to_load(name, starts, tables, tokens)
        self._restores.append(Restore(name, None if lookup is None else lookup.result(), places))

    def pass_over(self, name: str) -> None:
        """The request goes on without a restore."""
        if (tracked := self._tracked.get(name)) is not None:
            self._release(tracked)

    def loaded(self, name: str, failed: bool) -> None:
        if name not in self._restoring:
            return
        lookup = self._restoring.pop(name)
        if (tracked := self._tracked.get(name)) is not None:
            tracked.may_restore = not failed
            if not failed and lookup is not None:
                tracked.stored = max(tracked.stored, lookup.result().tokens)
        self._end_lease(lookup)

    def finish(self, name: str) -> None:
        if (tracked := self._tracked.pop(name, None)) is not None:
            self._release(tracked)

    def forget(self) -> None:
        """After new weights. Others may still use the old pages, so new ones get other keys."""
        self._salt = secrets.token_bytes(16)
        for name in list(self._tracked):
            self.finish(name)

    def order(self, step: SchedulerOutput, orders: Orders) -> None:
        orders.restores, self._restores = self._restores, []
        if not self._link.is_up():
            return
        if not self._link.announced:
            orders.store, self._link.announced = self._link.address, True
        for name, scheduled in step.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(name)) is not None and self._rows:
                self._put_rows(tracked, tracked.request.num_computed_tokens + scheduled, orders)
        for name, states in step.kv_connector_block_state.boundary_state_offloads.items():
            if (tracked := self._tracked.get(name)) is not None:
                for group, block, tokens in states:
                    self._put_state(tracked, group, block, tokens, orders)

    def _storable(self, request: Request, tokens: int) -> int:
        """Whole pages, and no draft token that may yet be rejected."""
        tokens = min(tokens, request.num_tokens - self._lookahead)
        if isinstance(params := request.kv_transfer_params, dict):
            cap = get_max_offload_tokens(params)
            tokens = tokens if cap is None else min(tokens, cap)
        return tokens - tokens % self._link.page_tokens

    def _put_rows(self, tracked: _Tracked, computed: int, orders: Orders) -> None:
        if computed < tracked.stored + self._link.page_tokens:
            return
        tokens = range(tracked.stored, self._storable(tracked.request, computed))
        if not tokens:
            return
        name = tracked.request.request_id
        tables = self._groups.manager.get_block_ids(name)
        places = [p for p in self._groups.held(name, self._rows, tables, tokens) if p.tokens]
        self._put(tracked.keys.up_to(tokens.stop), places, orders)
        tracked.stored = tokens.stop

    def _put_state(
        self, tracked: _Tracked, group: int, block: int, tokens: int, orders: Orders
    ) -> None:
        request = tracked.request
        # Past the prompt, a state reaches its block only after the step's tokens are verified.
        whole = tokens == self._storable(request, min(tokens, request.num_prompt_tokens))
        if whole and self._pool.blocks[block].block_hash_num_tokens == tokens:
            places = [Place(s, [block], range(tokens)) for s in self._states if s.group == group]
            self._put(tracked.keys.up_to(tokens), places, orders)

    def _put(self, keys: list[bytes], places: list[Place], orders: Orders) -> None:
        # The put holds its blocks itself: the request may end, be preempted or slide past them.
        blocks = [self._pool.blocks[b] for place in places for b in self._groups.blocks_of(place)]
        self._pool.touch(blocks)
        number = next(self._numbers)
        self._puts[number] = _OpenPut(blocks, self._ranks)
        orders.puts.append(Put(number, keys, places))

    def hear(self, report: Report) -> None:
        for number, ranks in report.puts.items():
            put = self._puts[number]
            put.ranks -= ranks
            if put.ranks == 0:
                self._pool.free_blocks(reversed(self._puts.pop(number).blocks))
        if report.store_lost:
            self._lose("a worker lost its connection")

    def needs_steps(self) -> bool:
        return bool(self._puts) or (not self._link.announced and self._link.is_up())

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for put in self._puts.values() for block in put.blocks)

    def _release(self, tracked: _Tracked) -> None:
        self._end_lease(tracked.lookup)
        tracked.lookup = None

    def _end_lease(self, lookup: Future[Hit] | None) -> None:
        if lookup is not None and not lookup.cancel() and self._link.is_up():
            self._link.call(lambda _: lookup.result().release())

    def _lose(self, cause: object) -> None:
        for tracked in self._tracked.values():
            tracked.lookup = None
        self._link.lose(cause)

    def close(self) -> None:
        self._link.close()
