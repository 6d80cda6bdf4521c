"""Gives SGLang the linker, and lets `LinkedTree` see what the linker's interface leaves out."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import ClearHiCacheReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.unified_cache import linker_factory
from sglang.srt.mem_cache.unified_cache.components.swa import SWAComponent
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from .._hooks import require, wrap
from .._rank import Rank
from .linker import KVFerryLinker
from .tree import LinkedTree

Original = Callable[..., Any]

_OVERRIDDEN = (
    "prefetch(self, req)",
    "match(self, key, req, result)",
    "_tail_hashes(self, key, result, device_hit_len)",
    "_sync_restorable_prefix(self, restorable, num_pages, device_hit_pages)",
    "load_back(self, req)",
    "release_request(self, request)",
    "_offload_node(self, node_id, transfers)",
)


def _tree(cache: Any) -> LinkedTree | None:
    linker = getattr(cache, "linker", None)
    return linker if isinstance(linker, LinkedTree) else None


def _create(create: Original, server_args: Any, params: Any, **options: Any) -> Any:
    if options["backend"] != "kvferry":
        return create(server_args, params, **options)
    return KVFerryLinker(Rank.current(), params, options.get("forward_stream"))


def _attach(attach: Original, cache: Any, cache_linker: Any) -> None:
    if isinstance(cache_linker, KVFerryLinker):
        cache.linker = LinkedTree(cache, cache_linker)
    else:
        attach(cache, cache_linker)


def _is_ready(is_ready: Original, cache: Any, request: Any) -> Any:
    tree = _tree(cache)
    return is_ready(cache, request) if tree is None else tree.lookup_has_ended(request.rid)


def _checkpoint(checkpoint: Original, cache: Any, req: Any, **options: Any) -> Any:
    if (tree := _tree(cache)) is None:
        return checkpoint(cache, req, **options)
    with tree.inserting(req):
        return checkpoint(cache, req, **options)


def _insert(insert: Original, cache: Any, params: Any) -> Any:
    result = insert(cache, params)
    if (tree := _tree(cache)) is not None:
        tree.put_new_nodes(params.key, result.prefix_len)
    return result


def _free_window(free: Original, window: Any, req: Any, pre_len: int, insert_params: Any) -> Any:
    tree = _tree(window.cache)
    frontier = pre_len if tree is None else tree.window_frontier(req, pre_len)
    return free(window, req, frontier, insert_params)


def _take_events(take: Original, cache: Any) -> Any:
    events, tree = take(cache), _tree(cache)
    if tree is None or tree.linker.events is None:
        return events
    return [*events, *tree.linker.events.take_events()]


def _clear_storage(clear: Original, scheduler: Any, recv_req: Any) -> Any:
    if (tree := _tree(scheduler.tree_cache)) is None:
        return clear(scheduler, recv_req)
    tree.linker.purge()
    return ClearHiCacheReqOutput(success=True)


def install() -> None:
    for signature in _OVERRIDDEN:
        require(UnifiedCacheLinkerWrapper, signature)
    wrap(linker_factory, "create_unified_cache_linker(server_args, params, backend)", _create)
    wrap(UnifiedRadixCache, "init_cache_linker(self, cache_linker)", _attach)
    wrap(UnifiedRadixCache, "check_prefetch_progress(self, request)", _is_ready)
    wrap(UnifiedRadixCache, "_checkpoint_into_tree(self, req)", _checkpoint)
    wrap(UnifiedRadixCache, "insert(self, params)", _insert)
    wrap(UnifiedRadixCache, "take_events(self)", _take_events)
    wrap(SWAComponent, "free_out_of_window_slots(self, req, pre_len, insert_params)", _free_window)
    wrap(Scheduler, "clear_hicache_storage_wrapped(self, recv_req)", _clear_storage)
