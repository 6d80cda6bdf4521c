"""Publishes where the store has this engine's pages, as vLLM's KV events."""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, resolve_block_hashes
from vllm.v1.request import Request

from .._engine.host_stores import HostStores
from .._engine.page_tracker import PageTracker
from ._groups import CacheGroups, is_full_attention

_MEDIUMS = {"host": MEDIUM_CPU, "disk": MEDIUM_STORAGE}


class _Blocks(NamedTuple):
    """The blocks of one cache group that end within one page."""

    event: BlockStored
    """With no tokens, which as a list would take ten times the memory."""
    tokens: Sequence[int]


class KVEventSource:
    """Only groups of full attention have events: a store has windows and state in few pages."""

    def __init__(self, groups: CacheGroups, stores: HostStores) -> None:
        self._groups, self._stores = groups, stores
        # Each host's store gets the same puts, so one stands for all.
        self.tracker: PageTracker[list[_Blocks]] = PageTracker(
            next(iter(stores.connections.values()))
        )
        self._group_ids = [
            number
            for number, group in enumerate(groups.layout.kv_cache_groups)
            if group.prefix_cacheable and is_full_attention(group)
        ]

    def note_pages(self, request: Request, keys: list[bytes], first: int, found: bool) -> None:
        """For the pages from `first` on, which are about to be put, or else were `found`."""
        for page in range(first, len(keys)):
            self.tracker.note(keys[page], partial(self._describe, request, page), found)

    def take_events(self) -> Iterator[KVCacheEvent]:
        for page, tier, stored in self.tracker.take_changes():
            for event, tokens in page:
                if stored:
                    yield replace(event, token_ids=list(tokens), medium=_MEDIUMS[tier])
                else:
                    yield BlockRemoved(event.block_hashes, _MEDIUMS[tier], event.group_idx)

    def _describe(self, request: Request, page: int) -> list[_Blocks]:
        size = self._stores.page_tokens
        described = (
            self._blocks(request, g, page * size, (page + 1) * size) for g in self._group_ids
        )
        return [blocks for blocks in described if blocks is not None]

    def _blocks(self, request: Request, group: int, start: int, stop: int) -> _Blocks | None:
        manager = self._groups.manager
        pool, size = manager.block_pool, manager.coordinator.single_type_managers[group].block_size
        hashes = resolve_block_hashes(request.block_hashes, pool.hash_block_size, size)
        blocks = range(start // size, min(stop // size, len(hashes)))
        if not blocks:
            return None
        extra_keys, media = [], 0
        for block in blocks:
            keys, media = pool.generate_event_extra_keys(
                request, block * size, (block + 1) * size, media
            )
            extra_keys.append(keys)
        lookahead = None
        if pool.num_hash_lookahead_tokens:
            lookahead = [
                pool.get_lookahead_token_ids(request, (block + 1) * size) for block in blocks
            ]
        event = pool._build_block_stored_event(
            request,
            block_hashes=[maybe_convert_block_hash(hashes[block]) for block in blocks],
            parent_block_hash=maybe_convert_block_hash(hashes[blocks[0] - 1])
            if blocks[0]
            else None,
            start_token_idx=blocks.start * size,
            end_token_idx=blocks.stop * size,
            block_size=size,
            kv_cache_group_id=group,
            extra_keys_list=extra_keys,
            lookahead_token_ids=lookahead,
        )
        kind, _ = manager.kv_cache_event_metadata[group]
        return _Blocks(
            replace(event, token_ids=[], kv_cache_spec_kind=kind), array("i", event.token_ids)
        )
