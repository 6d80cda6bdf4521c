"""Keeps the blocks that the workers are reading out of vLLM's free list.

A put or an offer needs its own reference to its blocks, because its request may end, be preempted
or slide its window past them.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ._block_pools import BlockPools


@dataclass
class _BlockHold:
    blocks: list[int]
    ranks: int
    """How many ranks have yet to report that the order has ended."""
    on_release: Callable[[int], None] | None
    since: float = field(default_factory=time.monotonic)


class BlockHolds:
    """References to blocks, each released once all ranks have finished its order."""

    def __init__(self, pools: BlockPools, ranks: int) -> None:
        self._pools, self._ranks = pools, ranks
        self._holds: dict[int, _BlockHold] = {}  # By the order's number, oldest first.

    def __bool__(self) -> bool:
        return bool(self._holds)

    def add(
        self, number: int, blocks: list[int], on_release: Callable[[int], None] | None = None
    ) -> None:
        self._pools.hold(blocks)
        self._holds[number] = _BlockHold(blocks, self._ranks, on_release)

    def handle_report(self, ended: Mapping[int, int]) -> None:
        for number in ended.keys() & self._holds.keys():
            self._holds[number].ranks -= ended[number]
            if self._holds[number].ranks == 0:
                self._release(number)

    def release_all(self) -> None:
        """Call it only after the workers are drained."""
        for number in list(self._holds):
            self._release(number)

    def oldest_seconds(self) -> float:
        return next((time.monotonic() - hold.since for hold in self._holds.values()), 0)

    def will_free_blocks(self) -> bool:
        blocks = self._pools.blocks
        return any(blocks[n].ref_cnt == 1 for hold in self._holds.values() for n in hold.blocks)

    def _release(self, number: int) -> None:
        hold = self._holds.pop(number)
        self._pools.release(hold.blocks)
        if hold.on_release is not None:
            hold.on_release(number)
