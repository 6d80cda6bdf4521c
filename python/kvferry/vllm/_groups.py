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

from .._engine.orders import Place, Rank, Section
from .._errors import InvalidArgument
from ._optional import present

# Exactly these: a subclass may keep other tokens, or rows that depend on more than their prefix.
_WHOLE = (managers.FullAttentionManager, managers.SinkFullAttentionManager)
_WINDOWS = (
    managers.SlidingWindowManager,
    managers.DFlashSlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
)
_STATES = (managers.MambaManager, managers.CircularBufferManager)


def is_state(group: KVCacheGroup) -> bool:
    """Whether one block stands for all tokens so far."""
    return group.manager_cls in _STATES


def require_supported(config: VllmConfig, layout: KVCacheConfig) -> None:
    model = config.model_config
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise InvalidArgument("kvferry's connector cannot follow prefill context parallelism")
    if model.is_diffusion or (model.pooler_config and not model.is_prefix_caching_supported):
        raise InvalidArgument("kvferry's connector is of no use to a model that reuses no prefix")
    for group in layout.kv_cache_groups:
        movable = group.enable_kv_transfer and not group.host_resident
        if not movable or group.manager_cls not in (*_WHOLE, *_WINDOWS, *_STATES):
            raise InvalidArgument(
                f"kvferry's connector cannot tell which blocks a {group.manager_cls.__name__} "
                "holds for a request"
            )


class Groups:
    def __init__(
        self, layout: KVCacheConfig, manager: KVCacheManager, ranks: Sequence[Rank]
    ) -> None:
        self.layout, self.manager = layout, manager
        self.sections = sorted({section for rank in ranks for section in rank.specs})
        self.forget = any(group.manager_cls not in _WHOLE for group in layout.kv_cache_groups)
        """Whether computing a token drops what an earlier one needed."""
        self.block_tokens: int = math.lcm(*(group.block_size for group in layout.kv_cache_groups))
        """The scheduler's block."""
        self.replay_tokens: int = max(g.prefix_replay_tokens for g in layout.kv_cache_groups)
        """How many tokens of a hit vLLM computes again, unless they came from prefill."""
        # By request and group, where a load began that left the rows before it unwritten.
        self._written_from: dict[str, dict[int, int]] = defaultdict(dict)

    def window(self, section: Section) -> int | None:
        """The tokens of as many blocks as the next token may read; None for all."""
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

    def held(
        self, name: str, sections: Iterable[Section], tables: Sequence[Sequence[int]], tokens: range
    ) -> list[Place]:
        """Those of `tokens` that the request's blocks still have."""
        written = self._written_from.get(name, {})
        return [
            self._place(s, tables[s.group], max(tokens.start, written.get(s.group, 0)), tokens.stop)
            for s in sections
        ]

    def to_offer(self, name: str, tables: Sequence[Sequence[int]], tokens: int) -> list[Place]:
        """The blocks that the token after the first `tokens` reads."""
        return [
            place
            for section in self.sections
            for place in self.held(name, [section], tables, self._read_by_next(section, tokens))
        ]

    def count_to_offer(self, tokens: int) -> int:
        """How many those are at most, before they are allocated."""
        counts = {}
        for section in self.sections:
            size, read = self._manager(section).block_size, self._read_by_next(section, tokens)
            state = is_state(self.layout.kv_cache_groups[section.group])
            counts[section.group] = 1 if state else cdiv(len(read), size)
        return sum(counts.values())

    def _read_by_next(self, section: Section, tokens: int) -> range:
        if self.layout.kv_cache_groups[section.group].manager_cls not in _WINDOWS:
            return range(tokens)
        manager = self._manager(section)
        return range(round_down(manager.get_num_skipped_tokens(tokens), manager.block_size), tokens)

    def page_rules(self) -> tuple[int, int | None]:
        """What a page must be a multiple of; and the tokens between the states that vLLM keeps."""
        layout = self.layout
        unit = math.lcm(*(section.unit for section in self.sections))
        if not all(group.prefix_cacheable for group in layout.kv_cache_groups):
            # Those are rebuilt after a hit, but only where vLLM's own hits could end.
            unit = math.lcm(unit, present(layout.cache_hit_alignment_tokens))
        states = [group for group in layout.prefix_cacheable_groups if is_state(group)]
        params = [cast(managers.MambaManager.Params, g.manager_config.params) for g in states]
        if not all(each.enable_prefix_caching for each in params):
            raise InvalidArgument(
                "a store needs --enable-prefix-caching for a model with recurrent state: without "
                "it, vLLM keeps no state to put"
            )
        return unit, math.lcm(*(group.block_size for group in states)) if states else None

    def to_load(
        self,
        name: str,
        starts: Mapping[Section, int],
        tables: Sequence[Sequence[int]],
        tokens: range,
    ) -> list[Place]:
        """What to fill of the blocks that vLLM has made for `tokens`.

        The source has each section from its entry in `starts` on.
        """
        places = []
        for section, available in starts.items():
            place = self._place(section, tables[section.group], tokens.start, tokens.stop)
            if self.layout.kv_cache_groups[section.group].manager_cls in _WINDOWS:
                unread = self._manager(section).get_num_skipped_tokens(tokens.stop)
                start = round_down(min(available, unread), section.unit)
                if start > place.tokens.start:
                    place = replace(place, tokens=range(start, place.tokens.stop))
                    self._withhold(name, section, start)
            if place.tokens:
                places.append(place)
        return places

    def _withhold(self, name: str, section: Section, start: int) -> None:
        """This request reads no row before `start`, but one with a shorter prefix would."""
        self._written_from[name][section.group] = start
        manager = self._manager(section)
        # vLLM's prefix cache passes over the blocks that it believes it has already.
        blocks = cdiv(start, manager.block_size)
        manager.num_cached_block[name] = max(manager.num_cached_block.get(name, 0), blocks)

    def release(self, name: str) -> None:
        """The request has given up its blocks."""
        self._written_from.pop(name, None)

    def blocks_of(self, place: Place) -> list[int]:
        if is_state(self.layout.kv_cache_groups[place.section.group]):
            return place.blocks
        return place.blocks[place.tokens.start // self._manager(place.section).block_size :]

    def _manager(self, section: Section) -> Any:
        return self.manager.coordinator.single_type_managers[section.group]

    def _place(self, section: Section, table: Sequence[int], start: int, stop: int) -> Place:
        size, unit = self._manager(section).block_size, section.unit
        last = (stop - 1) // size
        if is_state(self.layout.kv_cache_groups[section.group]):
            return Place(section, [table[min(last, len(table) - 1)]], range(stop))
        # vLLM puts one placeholder where it has freed a block, or never made one.
        null, first = self.manager.block_pool.null_block.block_id, last + 1
        while first > start // size and table[first - 1] != null:
            first -= 1
        stop = round_up(stop, unit)
        start = min(round_down(max(start, first * size), unit), stop)
        return Place(section, list(table[: last + 1]), range(start, stop))
