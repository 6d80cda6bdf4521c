"""Which of a request's tokens each of vLLM's cache groups holds, and where."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from .._errors import InvalidArgument
from ._messages import Place, Section

_STATES = (managers.MambaManager, managers.CircularBufferManager)
_KNOWN = (
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
    *_STATES,
)


def is_state(group: KVCacheGroup) -> bool:
    """Whether one block stands for all tokens so far."""
    return issubclass(group.manager_cls, _STATES)


def forgets(group: KVCacheGroup) -> bool:
    """Whether computing a token drops what an earlier one needed."""
    return not issubclass(group.manager_cls, managers.FullAttentionManager)


def window(group: KVCacheGroup) -> int | None:
    """How many tokens, at most, must be there for the next to be computed; None for all."""
    if issubclass(group.manager_cls, managers.ChunkedLocalAttentionManager):
        return int(group.manager_config.params.attention_chunk_size)
    return group.sliding_window_reach or None


def require_supported(config: VllmConfig, layout: KVCacheConfig) -> None:
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise InvalidArgument("kvferry's connector cannot follow prefill context parallelism")
    for group in layout.kv_cache_groups:
        movable = group.enable_kv_transfer and not group.host_resident
        if not movable or not issubclass(group.manager_cls, _KNOWN):
            raise InvalidArgument(
                f"kvferry's connector cannot tell which blocks a {group.manager_cls.__name__} "
                "holds for a request"
            )


class Groups:
    def __init__(self, layout: KVCacheConfig, manager: KVCacheManager) -> None:
        self.layout, self.manager = layout, manager

    def held(
        self, sections: Iterable[Section], tables: Sequence[Sequence[int]], tokens: range
    ) -> list[Place]:
        """Those of `tokens` that still have blocks."""
        return [self._place(section, tables[section.group], tokens) for section in sections]

    def needed(
        self, sections: Iterable[Section], tables: Sequence[Sequence[int]], tokens: range
    ) -> list[Place]:
        """Those of `tokens` that the next token will read. Blocks before them may be shared."""
        places = []
        for section in sections:
            skipped = self._manager(section).get_num_skipped_tokens(tokens.stop)
            wanted = range(max(tokens.start, skipped), tokens.stop)
            place = self._place(section, tables[section.group], wanted)
            if wanted and place.tokens:
                places.append(place)
        return places

    def blocks_of(self, place: Place) -> list[int]:
        if is_state(self.layout.kv_cache_groups[place.section.group]):
            return place.blocks
        return place.blocks[place.tokens.start // self._manager(place.section).block_size :]

    def _manager(self, section: Section) -> Any:
        return self.manager.coordinator.single_type_managers[section.group]

    def _place(self, section: Section, table: Sequence[int], tokens: range) -> Place:
        size, unit = self._manager(section).block_size, section.unit
        last = (tokens.stop - 1) // size
        if is_state(self.layout.kv_cache_groups[section.group]):
            return Place(section, [table[min(last, len(table) - 1)]], range(tokens.stop))
        # vLLM puts one placeholder where it has freed a block, or never made one.
        null, first = self.manager.block_pool.null_block.block_id, last + 1
        while first > tokens.start // size and table[first - 1] != null:
            first -= 1
        stop = tokens.stop + -tokens.stop % unit
        start = min(max(tokens.start, first * size) // unit * unit, stop)
        return Place(section, list(table[: last + 1]), range(start, stop))
