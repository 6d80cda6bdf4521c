"""Keeps the blocks that offers hold within a share of the cache."""

from collections import Counter
from collections.abc import Collection


class OfferBudget:
    """Counts the blocks of offers.

    A request reserves room before it is computed, so that no finished prefill is thrown away.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held: Counter[int] = Counter()  # Offers with a common prefix share blocks.
        self._reserved: dict[str, int] = {}
        self._reserved_blocks = 0
        # A FIFO queue, so that short prompts cannot starve a long one.
        self._waiting: dict[str, None] = {}

    @property
    def held_blocks(self) -> int:
        return len(self._held)

    def reserve(self, request: str, blocks: int) -> bool:
        """Whether room is reserved. If not, the request stays queued until a retry or `cancel`."""
        if request in self._reserved:
            return True
        self._waiting.setdefault(request)
        is_first = next(iter(self._waiting)) == request
        if not is_first or self.held_blocks + self._reserved_blocks + blocks > self.limit:
            return False
        del self._waiting[request]
        self._reserved[request] = blocks
        self._reserved_blocks += blocks
        return True

    def cancel(self, request: str) -> None:
        self._waiting.pop(request, None)
        self._reserved_blocks -= self._reserved.pop(request, 0)

    def hold(self, request: str, blocks: Collection[int]) -> bool:
        """Replaces the request's reservation with `blocks`. False if they exceed the limit."""
        self.cancel(request)
        if self.held_blocks + sum(block not in self._held for block in blocks) > self.limit:
            return False
        self._held.update(blocks)
        return True

    def release(self, blocks: Collection[int]) -> None:
        for block in blocks:
            self._held[block] -= 1
            if not self._held[block]:
                del self._held[block]
