"""Gives the blocks of all of an engine's pools one range of numbers.

An engine has one pool, and with HiSparse a second on the host, whose ids start from 0 again.
"""

from collections.abc import Iterable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager


class BlockPools:
    def __init__(self, manager: KVCacheManager) -> None:
        self._of_group = [each.block_pool for each in manager.coordinator.single_type_managers]
        self._first_number: dict[Any, int] = {}
        self.blocks: list[Any] = []
        """By number."""
        for pool in dict.fromkeys(self._of_group):
            self._first_number[pool] = len(self.blocks)
            self.blocks += pool.blocks

    @property
    def smallest_capacity(self) -> int:
        """Without the null block."""
        return min(len(pool.blocks) for pool in self._first_number) - 1

    @property
    def fewest_free(self) -> int:
        return min(int(pool.get_num_free_blocks()) for pool in self._first_number)

    def numbers(self, group: int, block_ids: list[int]) -> list[int]:
        first = self._first_number[self._of_group[group]]
        return [first + block for block in block_ids] if first else block_ids

    def hold(self, numbers: list[int]) -> None:
        for pool, blocks in self._by_pool(numbers):
            pool.touch(blocks)

    def release(self, numbers: list[int]) -> None:
        """In reverse, so that a prefix is evicted from its end."""
        for pool, blocks in self._by_pool(numbers):
            pool.free_blocks(reversed(blocks))

    def _by_pool(self, numbers: list[int]) -> Iterable[tuple[Any, list[Any]]]:
        for pool, first in self._first_number.items():
            stop = first + len(pool.blocks)
            yield pool, [self.blocks[number] for number in numbers if first <= number < stop]
