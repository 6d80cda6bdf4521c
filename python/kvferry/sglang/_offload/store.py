"""One rank's store, with its caches as the store must see them."""

import socket
from dataclasses import replace
from functools import lru_cache
from typing import Any

from sglang.srt.runtime_context import get_parallel

from ..._cache import Cache
from ..._engine import logger
from ..._engine.checkpoints import warn_if_unnamed
from ..._engine.host_stores import HostStores
from ..._engine.moves import Move
from ..._engine.options import ConnectorOptions
from ..._engine.orders import StepOrders, WorkerReport
from ..._engine.paging import default_page_tokens, min_tokens
from ..._engine.rank_store import RankStore
from ..._errors import PeerLost
from ..._sizes import round_up
from ..._spec import CacheSpec
from .._pools import Section
from .._rank import Rank


class LinkedStore:
    """Each rank asks its own host's store for its own cells. SGLang agrees on a hit's length."""

    def __init__(self, rank: Rank, with_events: bool) -> None:
        self.metrics, self.options = rank.metrics, rank.options
        self.pools = rank.describe_pools()
        self.host = socket.gethostname()
        # Puts of the last weights may still be starting after an update.
        self._caches = lru_cache(maxsize=2)(self.pools.caches)
        gpu = next(iter(self.caches(rank.weights.name).values()))._gpu
        self.stores = self._connect_all_ranks(with_events)
        self.copies = RankStore(self.options, 0, gpu)
        self.min_tokens = min_tokens(self.options, self.page_tokens)
        self.refresh()
        if rank.index == 0:
            self._describe_in_log(rank.weights.problem)

    @property
    def page_tokens(self) -> int:
        """0 until the store has first been reached."""
        return self.stores.page_tokens

    def caches(self, model: str) -> dict[Section, Cache]:
        return self._caches(model)

    def specs(self, model: str) -> list[CacheSpec]:
        """What a hit must have. SGLang restores a window in whole pages."""
        window = round_up(self.pools.window, self.pools.page_size)
        return [
            replace(spec, planes=tuple(replace(plane, window=window) for plane in spec.planes))
            if section == "window"
            else spec
            for section, cache in self.caches(model).items()
            for spec in [cache.spec]
        ]

    def refresh(self) -> bool:
        """Follows a store that has started or restarted. Returns whether the store is up."""
        is_up = self.stores.is_up()
        orders = StepOrders(model="")
        self.stores.add_orders(orders)
        self.copies.follow(orders, before_closing=lambda: None)
        self._report_losses()
        self.metrics.set("store_up", int(is_up))
        return is_up

    def finish(self, move: Move) -> None:
        """Waits for a put or a restore."""
        move.drain(self.metrics)
        move.record(self.metrics)
        if move.error is not None:
            logger.warning("kvferry's %s failed: %s", move.kind, move.error)
            self.copies.note_failure(move.error, move.store_generation)
            self._report_losses()

    def close(self) -> None:
        self.copies.close()
        self.stores.close()

    def _report_losses(self) -> None:
        report = WorkerReport()
        self.copies.add_to_report(report)
        self.stores.handle_report(report)

    def _connect(self, options: ConnectorOptions, with_events: bool) -> HostStores:
        page = self.pools.page_size
        default = default_page_tokens(self.options, page)
        return HostStores(options, [self.host], default, lambda size: size % page == 0, with_events)

    def _connect_all_ranks(self, with_events: bool) -> HostStores:
        """An engine's own store runs in the first rank of each host."""
        if self.options.store is not None:
            return self._connect(self.options, with_events)
        ranks: Any = get_parallel().tp_group
        first = ranks.all_gather_object(self.host).index(self.host)
        stores, path = None, None
        try:
            if first == ranks.rank_in_group:
                stores = self._connect(self.options, with_events)
                path = stores.connections[self.host].status().socket
        finally:  # The other ranks must not wait for one that has failed.
            path = ranks.all_gather_object(path)[first]
        if path is None:
            raise PeerLost("the engine's store did not start; see the log of its host's first rank")
        return stores or self._connect(replace(self.options, store=path, own_store={}), with_events)

    def _describe_in_log(self, problem: str) -> None:
        if self.page_tokens:
            path = self.stores.connections[self.host].status().socket
            logger.info("kvferry has a store at %s with pages of %d tokens", path, self.page_tokens)
        else:
            logger.info("kvferry will use a store at %s", self.options.store)
        warn_if_unnamed(problem)
