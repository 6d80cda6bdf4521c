"""What a store says of its contents: `PageEvent`, `PageEvents` and `ModelUsage`."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["host", "disk"]


@dataclass(frozen=True, match_args=False)
class PageEvent:
    """A page was stored in a tier of this host, or removed from one."""

    sequence: int
    """Counts up by one, over all models."""
    model: str
    key: bytes
    position: int
    stored: frozenset[Tier]
    removed: frozenset[Tier]
    tiers: frozenset[Tier]
    """Those that have the page after this event."""


@dataclass(frozen=True, match_args=False)
class PageEvents:
    events: list[PageEvent]
    last: int
    """Pass it to the next call."""
    lost: int
    """How many events before these the store had already forgotten."""


@dataclass(frozen=True, match_args=False)
class ModelUsage:
    """What a store holds of one model. A page counts in each tier that has any of its cells."""

    model: str
    host_pages: int
    host_bytes: int
    disk_pages: int
    disk_bytes: int


_TIERS: dict[tuple[bool, bool], frozenset[Tier]] = {
    (False, False): frozenset(),
    (True, False): frozenset({"host"}),
    (False, True): frozenset({"disk"}),
    (True, True): frozenset({"host", "disk"}),
}


def page_event(
    sequence: int,
    model: str,
    key: bytes,
    position: int,
    before: tuple[bool, bool],
    after: tuple[bool, bool],
) -> PageEvent:
    old, new = _TIERS[before], _TIERS[after]
    return PageEvent(sequence, model, key, position, new - old, old - new, new)
