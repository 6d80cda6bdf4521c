"""kvferry as SGLang's `UnifiedCacheLinker`.

That interface has neither requests nor positions, so `tree.py` tells the linker about those.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    OffsetLayerCounter,
    UnifiedCacheLinker,
)

from .._rank import Rank
from .kv_events import KVEventSource
from .puts import NodePut, Puts
from .restores import SECTIONS, Restores
from .store import LinkedStore
from .tracking import TrackedRequest


class KVFerryLinker(UnifiedCacheLinker):
    supported_load_modes = ("layer_wise",)

    def __init__(self, rank: Rank, params: Any, forward_stream: Any) -> None:
        self.rank, self.forward_stream = rank, forward_stream
        with_events = bool(params.enable_kv_cache_events)
        self.store = store = LinkedStore(rank, with_events)
        self.events = KVEventSource(store, params) if with_events else None
        self.puts = Puts(store, rank.device)
        self.layer_done_counter = self._restores = Restores(store, rank.device)
        sections = {"rows", *store.pools.sections}
        self.pools = {name: section for name, section in SECTIONS.items() if section in sections}
        if store.pools.has_draft:
            self.pools[PoolName.DRAFT] = "rows"
        self.request: Any = None
        """The request that SGLang is matching or loading."""
        self.all_ranks_agree: Callable[[bool], bool] = bool
        self.last_put: NodePut | None = None

    def track(self, request: Any) -> TrackedRequest:
        tracked = getattr(request, "kvferry_offload", None)
        if tracked is None or tracked.store is not self.store:  # SGLang may attach another linker.
            tracked = request.kvferry_offload = TrackedRequest(request, self.rank, self.store)
        return tracked

    def draft_layer_counter(self) -> Any:
        """A draft runs after the target's last layer."""
        return OffsetLayerCounter(self._restores, self._restores.num_layers)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        """Does not wait. Gives the lengths that can be restored, in pages past the device's hit."""
        tracked, store = self.track(self.request), self.store
        if not tracked.poll_lookup(self.request) or tracked.lookup is None:
            return []
        start, found = tracked.wanted.start, tracked.lookup.tokens
        # Windows and state are there only for the hit's end.
        shortest = start + store.min_tokens if store.pools.sections == ["rows"] else found
        ends = range(found, max(shortest, start + store.min_tokens) - 1, -store.page_tokens)
        return [(end - start) // store.pools.page_size for end in ends]

    def load(self, rid: str, transfers: list[Any]) -> bool:
        tracked = self.track(self.request)
        began = self._restores.begin(rid, tracked, transfers, self.record_transfer_ready())
        if succeeded := self.all_ranks_agree(began):
            assert tracked.lookup is not None
            tracked.stored_tokens = tracked.lookup.tokens
        else:
            self._restores.cancel(rid)
        tracked.release()
        return succeeded

    def start_layer_wise_loading(self) -> int:
        return self._restores.start_batch()

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self._restores.finish_batch(counter_index)

    def cancel_queued_load(self, rid: str) -> bool:
        return self._restores.cancel(rid)

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        self.last_put = self.puts.queue(transfers, self.record_transfer_ready())
        return True

    def num_completed_offloads(self) -> int:
        return self.puts.count_ended()

    def pop_completed_offload(self) -> bool:
        """A node is never offered again: the next request that extends it puts its rows anyway."""
        self.puts.finish_oldest()
        if self.events is not None:
            self.events.tracker.read_soon()
        return True

    def purge(self) -> None:
        """Removes the pages that this engine would find, now or after a restart."""
        self.puts.wait()
        if not self.store.options.read_only:
            self.store.stores.purge({self.rank.weights.name_at_start, self.rank.weights.name})
            if self.events is not None:
                self.events.tracker.remove_all()

    def reset(self) -> None:
        """SGLang empties its own cache, and tells its routers to forget all. The store stays."""
        self._restores.drain()
        self.puts.drain()
        if self.events is not None:
            self.events.tracker.tell_again()

    def close(self) -> None:
        self.reset()
        self.store.close()
