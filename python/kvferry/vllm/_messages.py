"""What an engine's scheduler and its workers tell each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .._spec import CacheSpec
from .._store import Hit


class Section(NamedTuple):
    """The layers of one of vLLM's cache groups that move alike. A rank has a cache for each."""

    group: int
    unit: int
    """The tokens that move as one: 1, or a packed block's."""

    @property
    def name(self) -> str:
        """Equal in two engines that differ in block size, so that the error can name both."""
        return f"{self.group}/{'rows' if self.unit == 1 else 'blocks'}"


@dataclass(frozen=True)
class Place:
    """A span, as the scheduler knows it: without the cache."""

    section: Section
    blocks: list[int]
    tokens: range


Sources = dict[str, list[str]]
"""By a section's name, the addresses of the ranks that hold it."""


@dataclass(frozen=True)
class Rank(KVConnectorHandshakeMetadata):
    host: str
    address: str
    specs: dict[Section, CacheSpec]


@dataclass(frozen=True)
class Send:
    request: str
    key: str
    places: list[Place]


@dataclass(frozen=True)
class Receive:
    request: str
    key: str
    sources: Sources
    places: list[Place]


@dataclass(frozen=True)
class Decline:
    key: str
    sources: Sources


@dataclass(frozen=True)
class Restore:
    request: str
    hit: Hit | None
    """None if its lease is gone, and the restore must fail."""
    places: list[Place]


@dataclass(frozen=True)
class Put:
    number: int
    keys: list[bytes]
    places: list[Place]


@dataclass
class Orders(KVConnectorMetadata):
    """For one step."""

    store: str | None = None
    """A socket to connect to, in place of any before it."""
    sends: list[Send] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    declines: list[Decline] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)


@dataclass
class Report(KVConnectorWorkerMetadata):
    puts: Counter[int] = field(default_factory=Counter)
    """By number, on how many ranks each has ended since the last report."""
    store_lost: bool = False

    def aggregate(self, other: Report) -> Report:
        return Report(self.puts + other.puts, self.store_lost or other.store_lost)
