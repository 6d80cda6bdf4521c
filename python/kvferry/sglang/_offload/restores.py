"""Restores hits into the slots that SGLang has taken for them, while the model waits by layer."""

import time
from contextlib import suppress
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName

from ..._cache import Span
from ..._engine.moves import Move
from ..._errors import Error, PeerLost, Timeout
from .._pools import Section
from .._streams import HostTable, SideStream
from .store import LinkedStore
from .tracking import TrackedRequest

SECTIONS: dict[Any, Section] = {
    PoolName.KV: "rows",
    PoolName.SWA: "window",
    PoolName.MAMBA: "state",
}
_POLL_SECONDS = 20e-6


class Restores:
    """It is the linker's `layer_done_counter` too. SGLang numbers layers from the pool's first."""

    def __init__(self, store: LinkedStore, device: Any) -> None:
        self._store, self._side = store, SideStream(device)
        self._queued: dict[str, Move] = {}
        self._batches: dict[int, list[Move]] = {}
        self._last_batch = -1
        self.num_layers = store.pools.layer_count
        self.consumer_index = -1

    def begin(self, name: str, tracked: TrackedRequest, transfers: list[Any], ready: Any) -> bool:
        """Returns whether all copies have begun. From then on, nothing can make their bytes wrong.

        So a store that is lost costs a hit here, where SGLang can still compute the prompt.
        """
        store = self._store
        store.refresh()
        move = self._queued[name] = Move("restore", store.copies.generation)
        hits = {} if tracked.lookup is None else tracked.lookup.hits
        try:
            for span in self._spans(tracked, transfers):
                handle = store.copies.restore(hits, span, self._side.after(*ready))
                move.handles[handle] = span.bytes
            for handle in move.handles:
                while handle.progress is None and not handle.done():
                    time.sleep(_POLL_SECONDS)
                if (error := handle.error) is not None:
                    raise error
        except Error as error:
            move.fail(error)
        return move.error is None

    def cancel(self, name: str) -> bool:
        """Returns once nothing writes the slots of a restore that is in no batch yet."""
        if (restore := self._queued.pop(name, None)) is not None:
            self._store.finish(restore)
        return restore is not None

    def start_batch(self) -> int:
        if not self._queued:
            return -1
        self._last_batch += 1
        self.set_consumer(self._last_batch)  # SGLang does so only for a model that generates.
        self._batches[self._last_batch], self._queued = list(self._queued.values()), {}
        return self._last_batch

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, threshold: int) -> None:
        layer = self._store.pools.first_layer + threshold
        for restore in self._batches.get(self.consumer_index, ()):
            for handle in restore.handles:
                with suppress(Error):  # `finish_batch` reports it.
                    handle.wait_layer(layer)

    def finish_batch(self, index: int) -> bool:
        restores = self._batches.pop(index, [])
        for restore in restores:
            restore.admitted = True
            self._store.finish(restore)
        # Losing the store fails a restore only after its copy, whose bytes are still right.
        return all(isinstance(r.error, PeerLost | Timeout | None) for r in restores)

    def drain(self) -> None:
        self.start_batch()
        for index in list(self._batches):
            self.finish_batch(index)

    def _spans(self, tracked: TrackedRequest, transfers: list[Any]) -> list[Span]:
        """State and windows come first: they are small, and early layers may need them."""
        pools, caches = self._store.pools, self._store.caches(tracked.model)
        slots = {SECTIONS[transfer.name]: transfer.device_indices for transfer in transfers}
        stop = tracked.wanted.start + len(slots["rows"])
        spans = []
        if "state" in caches:
            spans.append(caches["state"].span(HostTable(slots["state"], 1).pages(), stop))
        for section in (each for each in ("window", "rows") if each in caches):
            start = stop - len(slots[section])
            pages = HostTable(slots[section], pools.page_size).pages()
            spans.append(pools.span(caches[section], pages, start, range(start, stop)))
        return spans
