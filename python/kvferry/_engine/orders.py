"""What an engine's scheduler and its workers tell each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .._spec import CacheSpec
from .._store import Hit
from .adapters import UNKNOWN_DIGEST, Adapter
from .identity import ModelOrigin


class CacheSection(NamedTuple):
    """The layers of one of the engine's cache groups that move alike. A rank has a cache each."""

    group: int
    unit: int
    """The tokens that move as one: 1, or a packed block's."""

    @property
    def name(self) -> str:
        """Equal in two engines that differ in block size, so that the error can name both."""
        return f"{self.group}/{'rows' if self.unit == 1 else 'blocks'}"


@dataclass(frozen=True)
class SpanSpec:
    """A span, as the scheduler knows it: without the cache."""

    section: CacheSection
    blocks: list[int]
    tokens: range


SourceAddresses = dict[str, list[str]]
"""By a section's name, the addresses of the ranks that hold it."""


@dataclass(frozen=True)
class RankInfo:
    """How a worker introduces itself."""

    host: str
    address: str
    specs: dict[CacheSection, CacheSpec]
    origin: ModelOrigin


@dataclass(frozen=True)
class MoveOrder:
    """An order that reads or writes blocks."""

    number: int
    """Rises from one to the next."""
    span_specs: list[SpanSpec]


@dataclass(frozen=True)
class Send(MoveOrder):
    key: str
    adapter: Adapter | None


@dataclass(frozen=True)
class Put(MoveOrder):
    keys: list[bytes]
    adapter: Adapter | None


@dataclass(frozen=True)
class Receive(MoveOrder):
    request: str
    key: str
    sources: SourceAddresses


@dataclass(frozen=True)
class Restore(MoveOrder):
    request: str
    hit: Hit | None
    """None if its lease is gone, and the restore must fail."""


class RemoteOffer(NamedTuple):
    key: str
    sources: SourceAddresses


class StoreAddress(NamedTuple):
    socket: str
    generation: int
    """Rises whenever the workers must connect anew."""


@dataclass
class StepOrders:
    """For one step."""

    model: str
    store: StoreAddress | None = None
    sends: list[Send] = field(default_factory=list)
    recalls: list[str] = field(default_factory=list)
    """The keys of sends to end, unless decode has come for them."""
    receives: list[Receive] = field(default_factory=list)
    renewals: list[RemoteOffer] = field(default_factory=list)
    declines: list[RemoteOffer] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)


def merge_adapters(one: dict[int, str], other: dict[int, str]) -> dict[int, str]:
    """An adapter on which two ranks disagree has no name."""
    return one | {
        number: digest if one.get(number, digest) == digest else UNKNOWN_DIGEST
        for number, digest in other.items()
    }


@dataclass
class WorkerReport:
    """What has happened on the workers since the last one."""

    ended: Counter[int] = field(default_factory=Counter)
    """By a send's or a put's number, on how many ranks it has ended."""
    expired: set[int] = field(default_factory=set)
    """Those of the sends whose time ran out."""
    lost_store_generation: int = 0
    """The generation of a connection to the store that has broken."""
    weights_loaded: bool = False
    adapters: dict[int, str] = field(default_factory=dict)
    """By number, the digests of those that were loaded."""

    def __bool__(self) -> bool:
        return bool(
            self.ended or self.lost_store_generation or self.weights_loaded or self.adapters
        )

    def aggregate(self, other: WorkerReport) -> WorkerReport:
        return WorkerReport(
            self.ended + other.ended,
            self.expired | other.expired,
            max(self.lost_store_generation, other.lost_store_generation),
            self.weights_loaded or other.weights_loaded,
            merge_adapters(self.adapters, other.adapters),
        )
