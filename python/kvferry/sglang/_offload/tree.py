"""Connects the linker to SGLang's prefix tree, under either of the tree's cores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper

from ..._sizes import round_up
from .linker import KVFerryLinker
from .puts import NodePut


class LinkedTree(UnifiedCacheLinkerWrapper):
    """Takes the place of SGLang's wrapper, whose flow it keeps."""

    def __init__(self, cache: Any, linker: KVFerryLinker) -> None:
        super().__init__(cache, linker)
        self.linker, self._rank = linker, linker.rank
        linker.all_ranks_agree = self._all_ranks_agree
        self._matched: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._inserting: Any = None
        self._new_nodes: dict[Any, NodePut] = {}

    def prefetch(self, req: Any) -> None:
        """Starts the lookup as soon as a request is queued."""
        if not req.kv.holds_kv:
            self._rank.begin_request(req)
        if len(req.origin_input_ids) + len(req.output_ids) > self.linker.store.min_tokens:
            req.init_next_round_input(self.cache, cow_mamba=False)

    def lookup_has_ended(self, rid: str) -> bool:
        """Until it has, SGLang passes over the request, so a slow tier holds up no other."""
        request = self._matched.get(rid)
        if request is None or not (tracked := self.linker.track(request)).wanted:
            return True
        if not tracked.has_waited:
            tracked.has_waited = self._all_ranks_agree(tracked.poll_lookup(request))
        return tracked.has_waited

    def match(self, key: Any, req: Any, result: Any) -> Any:
        if not req.kv.holds_kv:
            self._rank.begin_request(req)
        self.linker.request = self._matched[req.rid] = req
        tracked = self.linker.track(req)
        tracked.wanted = range(0)
        try:
            return super().match(key, req, result)
        finally:
            self.linker.request = None

    def _tail_hashes(self, key: Any, result: Any, device_hit_len: int) -> list[str]:
        """The store has keys of its own, so only the number of SGLang's matters."""
        pages = (len(key) - device_hit_len) // self.cache.page_size
        if pages * self.cache.page_size < self.linker.store.min_tokens:
            return []
        tracked = self.linker.track(self.linker.request)
        tracked.wanted = range(device_hit_len, device_hit_len + pages * self.cache.page_size)
        tracked.tree_key = key
        return [""] * pages

    def _sync_restorable_prefix(
        self, restorable: list[int], *, num_pages: int, device_hit_pages: int
    ) -> Any:
        """The longest hit that all ranks have, and that any has. One rank needs no reduction."""
        if self._rank.group_size > 1:
            return super()._sync_restorable_prefix(
                restorable, num_pages=num_pages, device_hit_pages=device_hit_pages
            )
        longest = max((n for n in restorable if device_hit_pages < n <= num_pages), default=0)
        return longest, longest

    def load_back(self, req: Any) -> Any:
        self.linker.request = req
        try:
            loaded, node = super().load_back(req)
        finally:
            self.linker.request = None
        tracked = self.linker.track(req)
        if loaded and self.linker.events is not None:
            keys = tracked.keys_up_to(req, tracked.wanted.start + loaded)
            self.linker.events.note_pages(tracked.tree_key, keys, range(len(keys)), found=True)
        return loaded, node

    def release_request(self, request: Any) -> None:
        self._end_lookup(request.rid)
        super().release_request(request)

    @contextmanager
    def inserting(self, request: Any) -> Iterator[None]:
        """Around SGLang's insertion of a request's computed tokens."""
        self._end_lookup(request.rid)
        before, self._inserting = self._inserting, request
        try:
            yield
        finally:
            self._inserting = before

    def _offload_node(self, node_id: Any, transfers: list[Any]) -> None:
        super()._offload_node(node_id, transfers)
        assert self.linker.last_put is not None
        self._new_nodes[node_id] = self.linker.last_put

    def put_new_nodes(self, key: Any, known_tokens: int) -> None:
        """Call it after each insertion, with the length of `key` that the tree had before."""
        nodes, self._new_nodes = self._new_nodes, {}
        request, store = self._inserting, self.linker.store
        if request is None or len(key) < self.cache.page_size:
            return
        branch, is_stale = key.child_key(self.cache.page_size), self._rank.is_stale(request)
        is_fresh = self._rank.staleness.note_insert(branch, known_tokens == 0, is_stale)
        if not (nodes and is_fresh) or len(key) < store.min_tokens or store.options.read_only:
            return
        tracked = self.linker.track(request)
        if tracked.has_stored_all(len(key)) or not store.refresh():
            return
        paths = self.cache.tree_core.collect_path_info(list(nodes))
        ends = {node: path[-1].path_end for node, path in zip(nodes, paths, strict=True)}
        slots = self.cache.path_device_indices(max(ends, key=ends.__getitem__))
        puts = {ends[node]: put for node, put in nodes.items()}
        pages = self.linker.puts.plan(request, tracked, puts, slots)
        if pages and self.linker.events is not None:
            keys = tracked.keys_up_to(request, len(slots))
            self.linker.events.note_pages(key, keys, pages, found=False)

    def window_frontier(self, request: Any, frontier: int) -> int:
        """SGLang frees a window's rows before `frontier`'s. A hit ends earlier, at a whole page."""
        tracked = self.linker.track(request)
        # All ranks must free alike, but each has its own connection and lookup.
        found = torch.tensor([self.linker.store.page_tokens, tracked.shared_tokens])
        self.cache._all_reduce_attn_groups(found, torch.distributed.ReduceOp.MAX)
        page, shared = found.tolist()
        earliest = shared if request.kv.cache_protected_len < shared <= frontier else frontier
        if not page:
            return frontier
        window = self.linker.store.pools.window
        return int(max(0, earliest - earliest % page - round_up(window, page) + window))

    def _end_lookup(self, rid: str) -> None:
        if (request := self._matched.pop(rid, None)) is not None:
            tracked = self.linker.track(request)
            tracked.has_waited = False  # It looks up again if it is retracted.
            tracked.release()

    def _all_ranks_agree(self, is_true: bool) -> bool:
        if self._rank.group_size == 1:
            return is_true
        vote = torch.tensor(int(is_true))
        self.cache._all_reduce_attn_groups(vote, torch.distributed.ReduceOp.MIN)
        return bool(vote)
