"""Follows a store's events for the pages that this engine has put or found, for a router."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from .._store import Store
from .._store_events import PageEvents, Tier
from .host_stores import Connection

Description = TypeVar("Description")

_POLL_SECONDS = 0.05
# A page that is in no tier is remembered for this long after it was noted, since its put or its
# event may still be on the way.
_REMEMBER_SECONDS = 60
# A read that gives this many may have left more.
_MANY_EVENTS = 1024
_NOWHERE: frozenset[Tier] = frozenset()


@dataclass
class _Page(Generic[Description]):
    description: Description
    tiers: frozenset[Tier] = _NOWHERE
    """As last told to the router."""
    remember_until: float = 0


def _read(after: int, store: Store) -> PageEvents:
    return store.events(after)


class PageTracker(Generic[Description]):
    """A store knows a page only by its key. The engine adds a description in the router's terms."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pages: dict[bytes, _Page[Description]] = {}
        self._noted: deque[tuple[float, bytes]] = deque()
        self._changes: list[tuple[Description, Tier, bool]] = []
        self._session = self._last = 0
        self._reading: Future[PageEvents] | None = None
        self._read_at = 0.0
        self._reads_due = 0
        """How many reads must end before the engine may go idle."""

    def note(self, key: bytes, describe: Callable[[], Description], is_in_host: bool) -> None:
        """Call it for a page that is about to be put, or that a lookup has found."""
        self._follow_connection()
        if (page := self._pages.get(key)) is None:
            page = self._pages[key] = _Page(describe())
        # Even if it seems to be in a tier: an event that has not been read may say otherwise.
        page.remember_until = time.monotonic() + _REMEMBER_SECONDS
        self._noted.append((page.remember_until, key))
        if is_in_host:
            self._move(page, page.tiers | {"host"})

    def read_soon(self) -> None:
        """Call it when a put has ended. A read in progress may have been too early for it."""
        self._reads_due = 1 if self._reading is None else 2

    def tell_again(self) -> None:
        """Call it when the router has been told to forget all."""
        self._changes = [
            (page.description, tier, True) for page in self._pages.values() for tier in page.tiers
        ]
        self.read_soon()

    def needs_steps(self) -> bool:
        return bool(self._changes) or (self._reads_due > 0 and self._connection.status().up)

    def take_changes(self) -> list[tuple[Description, Tier, bool]]:
        """Each change's page, its tier, and whether it was stored there or removed."""
        self._follow_connection()
        now = time.monotonic()
        if self._reading is not None and self._reading.done():
            reading, self._reading = self._reading, None
            self._reads_due = max(0, self._reads_due - 1)
            if reading.exception() is None and self._follow_connection():
                self._apply(reading.result(), now)
        is_due = self._reads_due > 0 or now > self._read_at + _POLL_SECONDS
        if self._reading is None and is_due and self._connection.status().up:
            self._reading, self._read_at = self._connection.call(partial(_read, self._last)), now
        while self._noted and self._noted[0][0] <= now:
            self._forget_if_nowhere(self._noted.popleft()[1], now)
        changes, self._changes = self._changes, []
        return changes

    def _follow_connection(self) -> bool:
        """Returns False if the connection is a new one, whose events have other numbers."""
        status = self._connection.status()
        if status.session == self._session:
            return True
        self._session, self._last, self._reading = status.session, status.first_event, None
        self.remove_all()
        return False

    def _apply(self, found: PageEvents, now: float) -> None:
        self._last = found.last
        if found.lost:
            self.remove_all()
        if len(found.events) >= _MANY_EVENTS:
            self.read_soon()
        for event in found.events:
            if (page := self._pages.get(event.key)) is not None:
                self._move(page, event.tiers)
                self._forget_if_nowhere(event.key, now)

    def remove_all(self) -> None:
        """After a gap or a purge, any page may be gone. A page's next hit brings it back."""
        now = time.monotonic()
        for key, page in reversed(list(self._pages.items())):
            self._move(page, _NOWHERE)
            self._forget_if_nowhere(key, now)

    def _move(self, page: _Page[Description], tiers: frozenset[Tier]) -> None:
        self._changes += [(page.description, tier, True) for tier in tiers - page.tiers]
        self._changes += [(page.description, tier, False) for tier in page.tiers - tiers]
        page.tiers = tiers

    def _forget_if_nowhere(self, key: bytes, now: float) -> None:
        page = self._pages.get(key)
        if page is not None and not page.tiers and page.remember_until <= now:
            del self._pages[key]
