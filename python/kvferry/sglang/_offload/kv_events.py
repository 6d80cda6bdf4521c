"""Publishes where the store has this engine's pages, as SGLang's KV events."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace
from sglang.srt.disaggregation.kv_events import BlockRemoved, StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder, _continuing_span
from sglang.srt.mem_cache.utils import get_event_hash_str, get_storage_hash_str

from ..._engine.page_tracker import PageTracker
from .store import LinkedStore

_MEDIUMS = {"host": StorageMedium.CPU, "disk": StorageMedium.DISK}


class _Page(NamedTuple):
    """SGLang's blocks within one of the store's pages."""

    event: Any
    """With no tokens, which as a list would take ten times the memory."""
    tokens: Sequence[int]
    is_bigram: bool


class KVEventSource:
    def __init__(self, store: LinkedStore, params: Any) -> None:
        self._store, self._block_size = store, params.page_size
        self.tracker: PageTracker[_Page] = PageTracker(store.stores.connections[store.host])
        self._recorder = KVCacheEventRecorder(
            enabled=False,
            page_size=params.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )

    def note_pages(self, tree_key: Any, keys: list[bytes], pages: range, found: bool) -> None:
        """For pages that are about to be put, or else were `found`."""
        has_namespace = tree_key.extra_key is not None or tree_key.cache_salt is not None
        hash_blocks = get_event_hash_str if has_namespace else get_storage_hash_str
        whole = tree_key[: pages.stop * self._store.page_tokens]
        hashes = cache(lambda: hash_blocks(whole, None, page_size=self._block_size))

        def describe(page: int) -> _Page:
            return self._describe(whole, hashes(), page)

        for page in pages:
            self.tracker.note(keys[page], partial(describe, page), found)

    def take_events(self) -> Iterator[Any]:
        for (event, tokens, is_bigram), tier, stored in self.tracker.take_changes():
            hashes = list(event.block_hashes)
            if stored:
                ids = list(zip(tokens[::2], tokens[1::2], strict=True) if is_bigram else tokens)
                yield replace(event, block_hashes=hashes, token_ids=ids, medium=_MEDIUMS[tier])
            else:
                yield BlockRemoved(block_hashes=hashes, medium=_MEDIUMS[tier])

    def _describe(self, tree_key: Any, hashes: list[str], page: int) -> _Page:
        size = self._store.page_tokens
        first, stop = (n * size // self._block_size for n in (page, page + 1))
        own, parent = hashes[first:stop], hashes[first - 1] if first else None
        node = _continuing_span(
            tree_key[page * size : (page + 1) * size],
            hash_value=own,
            event_hash_value=own,
            parent_hash=parent,
            parent_event_hash=parent,
        )
        blocks = list(self._recorder.storage_metadata(node).values())
        tokens: Iterator[Any] = chain.from_iterable(block.token_ids for block in blocks)
        event = replace(blocks[0], block_hashes=[b.block_hashes[0] for b in blocks], token_ids=[])
        flat = chain.from_iterable(tokens) if tree_key.is_bigram else tokens
        return _Page(event, array("i", flat), tree_key.is_bigram)
