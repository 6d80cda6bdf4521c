"""Tells which entries of SGLang's prefix tree other weights may have computed.

The tree survives an update unless it is flushed. Reusing such entries is the operator's choice, but
what is computed from them must not reach a store.
"""

from collections.abc import Hashable

_MAX_BRANCHES = 1 << 16


class Staleness:
    """A **branch** is all entries that begin with one page. It is stale if any of them may be."""

    def __init__(self) -> None:
        self.epoch = 0
        """Increases with each change of weights. A request that runs across one is stale."""
        self.has_stale_entries = False
        self._fresh_branches: set[Hashable] = set()

    def note_update(self) -> None:
        self.epoch += 1
        self.has_stale_entries = True
        self._fresh_branches.clear()

    def note_flush(self) -> None:
        self.has_stale_entries = False
        self._fresh_branches.clear()

    def note_insert(self, branch: Hashable, is_new: bool, is_stale: bool) -> bool:
        """Returns whether the branch is fresh. `is_new` says that the tree lacked it before."""
        if is_stale:
            self.has_stale_entries = True
            self._fresh_branches.discard(branch)
        elif is_new and self.has_stale_entries:
            if len(self._fresh_branches) >= _MAX_BRANCHES:  # The tree has evicted most of them.
                self._fresh_branches.clear()
            self._fresh_branches.add(branch)
        return not self.has_stale_entries or branch in self._fresh_branches
