"""The messages between an engine's scheduler and its workers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._spec import CacheSpec
from .._store import Hit
from .adapters import UNKNOWN_DIGEST, Adapter
from .identity import ModelOrigin
from .store_connection import StoreStatus


class CacheSection(NamedTuple):
    """The layers of one of the engine's cache groups that move together.

    A rank describes each section as one `Cache`.
    """

    group: int
    unit: int
    """The tokens that move together: 1 for rows, or a block's tokens for an opaque block."""
    name: str
    """The same in the peer's engine."""


@dataclass(frozen=True)
class SpanSpec:
    """A span as the scheduler knows it: blocks and tokens, without a `Cache`."""

    section: CacheSection
    blocks: list[int]
    tokens: range


SourceAddresses = dict[str, list[str]]
"""By section name, the addresses of the ranks that hold that section."""


@dataclass(frozen=True)
class RankInfo:
    """What a worker tells the scheduler at start-up."""

    host: str
    address: str
    specs: dict[CacheSection, CacheSpec]
    origin: ModelOrigin
    admits_early: bool = False
    """Whether the rank may report a restore as complete before it is; see admission.py."""


@dataclass(frozen=True)
class MoveOrder:
    """An order that reads or writes blocks. A subclass's lower-case name is a metric label."""

    number: int
    """Increases with each order of an engine."""
    span_specs: list[SpanSpec]


@dataclass(frozen=True)
class Send(MoveOrder):
    key: str
    adapter: Adapter | None
    ready: bool = True
    """If not, the send starts before its step, and `SendProgress` says what has been computed."""
    keep_seconds: float | None = None
    """Set for a finished turn, which nobody may ever ask for: how long it is on offer."""


class SendProgress(NamedTuple):
    """After this step, the send with that order's number has its first `tokens` tokens."""

    number: int
    tokens: int
    by_layer: bool
    """Whether the step computes enough of them for each layer to be worth a transfer."""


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
    hits: dict[str, Hit]
    """By host. Empty if the lease is gone, in which case the restore must fail."""
    alone: bool = False
    """Whether the engine has no other request that runs or loads."""


class RemoteOffer(NamedTuple):
    key: str
    sources: SourceAddresses


class StoreAddress(NamedTuple):
    socket: str
    generation: int
    """Increases whenever the workers must reconnect."""


class RelayedCall(NamedTuple):
    """A call of a `StoreConnection`'s method, on another host than the scheduler's."""

    method: str
    arguments: tuple[Any, ...]
    number: int | None = None
    """Set if the scheduler wants the result."""


class RelayReport(NamedTuple):
    status: StoreStatus
    results: dict[int, tuple[Any, BaseException | None]]
    """By the call's number: its result or its error."""


@dataclass
class HostOrders:
    """What the ranks of one host are told about its store."""

    address: StoreAddress | None = None
    calls: list[RelayedCall] = field(default_factory=list)
    relay_rank: int = 0
    """The rank that makes the calls."""
    with_events: bool = False


@dataclass
class StepOrders:
    """Everything that the scheduler tells the workers for one step."""

    model: str
    computes: bool = False
    prefills: bool = False
    """Whether the step computes several tokens of a prompt."""
    copies_blocks: bool = False
    """Whether the engine copies blocks before the step."""
    hosts: dict[str, HostOrders] = field(default_factory=dict)
    sends: list[Send] = field(default_factory=list)
    progress: list[SendProgress] = field(default_factory=list)
    cancels: list[int] = field(default_factory=list)
    """The numbers of sends whose tokens will not all be computed."""
    recalls: list[str] = field(default_factory=list)
    """The keys of sends to cancel, unless decode has already claimed them."""
    receives: list[Receive] = field(default_factory=list)
    renewals: list[RemoteOffer] = field(default_factory=list)
    declines: list[RemoteOffer] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    puts: list[Put] = field(default_factory=list)


def merge_adapters(one: dict[int, str], other: dict[int, str]) -> dict[int, str]:
    """Merges two ranks' adapter digests. Where they disagree, the digest becomes unknown."""
    return one | {
        number: digest if one.get(number, digest) == digest else UNKNOWN_DIGEST
        for number, digest in other.items()
    }


@dataclass
class WorkerReport:
    """What has happened on the workers since their last report."""

    ended: Counter[int] = field(default_factory=Counter)
    """By the number of a send, a put or a restore: on how many ranks it has ended."""
    expired: set[int] = field(default_factory=set)
    """The numbers of the sends whose lease ran out."""
    lost_stores: dict[str, int] = field(default_factory=dict)
    """By host, the generation of a store connection that has broken."""
    relays: dict[str, RelayReport] = field(default_factory=dict)
    """By host."""
    weights_loaded: bool = False
    adapters: dict[int, str] = field(default_factory=dict)
    """The digests of newly loaded adapters, by adapter id."""

    def __bool__(self) -> bool:
        return bool(
            self.ended or self.lost_stores or self.relays or self.weights_loaded or self.adapters
        )

    def aggregate(self, other: WorkerReport) -> WorkerReport:
        return WorkerReport(
            self.ended + other.ended,
            self.expired | other.expired,
            dict(Counter(self.lost_stores) | Counter(other.lost_stores)),
            self.relays | other.relays,
            self.weights_loaded or other.weights_loaded,
            merge_adapters(self.adapters, other.adapters),
        )
