"""Which of a request's tokens each of vLLM's cache groups holds, and where."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from .._engine.orders import CacheSection, RankInfo, SpanSpec
from .._errors import InvalidArgument
from ._block_pools import BlockPools
from ._hisparse import has_host_pool, is_copy_of_host_pool, require_mirroring
from ._optional import not_none

# Match these classes exactly: a subclass may keep other tokens, or rows that depend on more than
# their prefix.
_FULL_ATTENTION = (
    managers.FullAttentionManager,
    managers.SinkFullAttentionManager,
    managers.HiSparseHostManager,
)
_WINDOWS = (
    managers.SlidingWindowManager,
    managers.DFlashSlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
)
_STATES = (managers.MambaManager, managers.CircularBufferManager)


def is_state(group: KVCacheGroup) -> bool:
    """Whether the group holds recurrent state: one block for all tokens so far."""
    return group.manager_cls in _STATES


def is_full_attention(group: KVCacheGroup) -> bool:
    return group.manager_cls in _FULL_ATTENTION


def moved_groups(layout: KVCacheConfig) -> dict[int, KVCacheGroup]:
    """By number."""
    return {n: g for n, g in enumerate(layout.kv_cache_groups) if not is_copy_of_host_pool(g)}


def require_supported(config: VllmConfig, layout: KVCacheConfig) -> None:
    model = config.model_config
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise InvalidArgument("kvferry's connector cannot follow prefill context parallelism")
    if model.is_diffusion or (model.pooler_config and not model.is_prefix_caching_supported):
        raise InvalidArgument("kvferry's connector is of no use to a model that reuses no prefix")
    require_mirroring(config)
    for group in moved_groups(layout).values():
        is_known = group.manager_cls in (*_FULL_ATTENTION, *_WINDOWS, *_STATES)
        if not (is_known and group.enable_kv_transfer):
            raise InvalidArgument(
                f"kvferry's connector cannot tell which blocks a {group.manager_cls.__name__} "
                "holds for a request"
            )


class CacheGroups:
    """Translates a request's block tables and token ranges into `SpanSpec`s for the workers."""

    def __init__(
        self, layout: KVCacheConfig, manager: KVCacheManager, ranks: Sequence[RankInfo]
    ) -> None:
        self.layout, self.manager, self.pools = layout, manager, BlockPools(manager)
        self.sections = sorted({section for rank in ranks for section in rank.specs})
        self.drops_old_tokens = not all(map(is_full_attention, moved_groups(layout).values()))
        """Whether any group is a window or a state, and so discards earlier tokens' data."""
        self.block_tokens: int = math.lcm(*(group.block_size for group in layout.kv_cache_groups))
        """The tokens in a scheduler block."""
        self.replay_tokens: int = max(g.prefix_replay_tokens for g in layout.kv_cache_groups)
        """How many tokens of a hit vLLM recomputes, unless the hit came from prefill."""
        # By request and group: the first token that a load wrote, if it skipped earlier rows.
        self._written_from: dict[str, dict[int, int]] = defaultdict(dict)

    def window(self, section: CacheSection) -> int | None:
        """The section's window in tokens, rounded up to whole blocks; None if it has no window."""
        group = self.layout.kv_cache_groups[section.group]
        if group.manager_cls not in _WINDOWS:
            return None
        params = group.manager_config.params
        tokens = (
            params.attention_chunk_size
            if isinstance(params, managers.ChunkedLocalAttentionManager.Params)
            else group.sliding_window_reach
        )
        return int(round_up(tokens, self._manager(section).block_size))

    def held_spans(
        self,
        request_id: str,
        sections: Iterable[CacheSection],
        tables: Sequence[Sequence[int]],
        tokens: range,
    ) -> list[SpanSpec]:
        """For each section, the part of `tokens` that the request's blocks still hold."""
        written = self._written_from.get(request_id, {})
        return [
            self._span_spec(
                s, tables[s.group], max(tokens.start, written.get(s.group, 0)), tokens.stop
            )
            for s in sections
        ]

    def spans_to_offer(
        self, request_id: str, tables: Sequence[Sequence[int]], tokens: int
    ) -> list[SpanSpec]:
        """The spans that the token after the first `tokens` tokens reads."""
        return [
            span_spec
            for section in self.sections
            for span_spec in self.held_spans(
                request_id, [section], tables, self._read_by_next(section, tokens)
            )
        ]

    def blocks_to_offer(self, tokens: int) -> int:
        """An upper bound on the blocks of `spans_to_offer`, known before they are allocated."""
        counts = {}
        for section in self.sections:
            size, read = self._manager(section).block_size, self._read_by_next(section, tokens)
            state = is_state(self.layout.kv_cache_groups[section.group])
            counts[section.group] = 1 if state else cdiv(len(read), size)
        return sum(counts.values())

    def _read_by_next(self, section: CacheSection, tokens: int) -> range:
        if self.layout.kv_cache_groups[section.group].manager_cls not in _WINDOWS:
            return range(tokens)
        manager = self._manager(section)
        return range(round_down(manager.get_num_skipped_tokens(tokens), manager.block_size), tokens)

    def page_rules(self) -> tuple[int, int | None]:
        """Returns the unit that must divide a page, and the tokens between saved states, if any."""
        layout = self.layout
        unit = math.lcm(*(section.unit for section in self.sections))
        if not all(group.prefix_cacheable for group in layout.kv_cache_groups):
            # vLLM rebuilds uncacheable groups after a hit, but only at its own hit alignment.
            unit = math.lcm(unit, not_none(layout.cache_hit_alignment_tokens))
        states = [group for group in layout.prefix_cacheable_groups if is_state(group)]
        params = [cast(managers.MambaManager.Params, g.manager_config.params) for g in states]
        if not all(each.enable_prefix_caching for each in params):
            raise InvalidArgument(
                "a store needs --enable-prefix-caching for a model with recurrent state: without "
                "it, vLLM keeps no state to put"
            )
        return unit, math.lcm(*(group.block_size for group in states)) if states else None

    def spans_to_load(
        self,
        request_id: str,
        starts: Mapping[CacheSection, int],
        tables: Sequence[Sequence[int]],
        tokens: range,
    ) -> list[SpanSpec]:
        """The spans to fill in the blocks that vLLM has allocated for `tokens`.

        `starts` gives the first token that the source has of each section.
        """
        span_specs = []
        for section, available in starts.items():
            table = tables[section.group]
            start = self._first_uncached_token(section, table, tokens.start)
            span_spec = self._span_spec(section, table, start, tokens.stop)
            if self.layout.kv_cache_groups[section.group].manager_cls in _WINDOWS:
                unread = self._manager(section).get_num_skipped_tokens(tokens.stop)
                start = round_down(min(available, unread), section.unit)
                if start > span_spec.tokens.start:
                    span_spec = replace(span_spec, tokens=range(start, span_spec.tokens.stop))
                    self._exclude_from_prefix_cache(request_id, section, start)
            if span_spec.tokens:
                span_specs.append(span_spec)
        return span_specs

    def _first_uncached_token(self, section: CacheSection, table: Sequence[int], start: int) -> int:
        """HiSparse's pool may have more of a prefix than the other groups. vLLM then gives the
        request those blocks, which other requests may be reading, so a load must not write them."""
        manager = self._manager(section)
        if not manager.retains_longer_hit:
            return start
        blocks, size = manager.block_pool.blocks, manager.block_size
        while start // size < len(table) and blocks[table[start // size]].block_hash is not None:
            start = round_down(start, size) + size
        return start

    def _exclude_from_prefix_cache(
        self, request_id: str, section: CacheSection, start: int
    ) -> None:
        """Keeps blocks with unwritten rows before `start` out of vLLM's prefix cache.

        This request never reads those rows, but a request with a shorter prefix would.
        """
        self._written_from[request_id][section.group] = start
        manager = self._manager(section)
        # vLLM skips the blocks that it believes it has already cached.
        blocks = cdiv(start, manager.block_size)
        manager.num_cached_block[request_id] = max(
            manager.num_cached_block.get(request_id, 0), blocks
        )

    def release(self, request_id: str) -> None:
        """Call it when the request has freed its blocks."""
        self._written_from.pop(request_id, None)

    def blocks_of(self, span_specs: Iterable[SpanSpec]) -> list[int]:
        """The blocks that the spans lie in, each once, by their numbers in `pools`."""
        blocks: list[int] = []
        for span_spec in span_specs:
            group, size = span_spec.section.group, self._manager(span_spec.section).block_size
            state = is_state(self.layout.kv_cache_groups[group])
            first = 0 if state else span_spec.tokens.start // size
            blocks += self.pools.numbers(group, span_spec.blocks[first:])
        return list(dict.fromkeys(blocks))

    def allocate_ahead(self, request_id: str, tokens: int) -> bool:
        """Gives a starting request the blocks for `tokens` now, and not step by step, if it can."""
        if self.drops_old_tokens or has_host_pool(self.layout):
            return False
        managers = self.manager.coordinator.single_type_managers
        tables = self.manager.get_block_ids(request_id)
        lacking = sum(
            max(0, cdiv(tokens, each.block_size) - len(table))
            for each, table in zip(managers, tables, strict=True)
        )
        if lacking > self.manager.block_pool.get_num_free_blocks():
            return False
        if lacking:
            self.manager.coordinator.allocate_new_blocks(request_id, tokens, tokens)
        return True

    def _manager(self, section: CacheSection) -> Any:
        return self.manager.coordinator.single_type_managers[section.group]

    def _span_spec(
        self, section: CacheSection, table: Sequence[int], start: int, stop: int
    ) -> SpanSpec:
        size, unit = self._manager(section).block_size, section.unit
        last = (stop - 1) // size
        if is_state(self.layout.kv_cache_groups[section.group]):
            return SpanSpec(section, [table[min(last, len(table) - 1)]], range(stop))
        # vLLM puts its null block in the table where it has freed a block or never allocated one.
        null, first = self._manager(section).block_pool.null_block.block_id, last + 1
        while first > start // size and table[first - 1] != null:
            first -= 1
        stop = round_up(stop, unit)
        start = min(round_down(max(start, first * size), unit), stop)
        return SpanSpec(section, list(table[: last + 1]), range(start, stop))
