"""The offers that an engine has open: their blocks, their budget, and the orders about them."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from vllm.v1.request import Request

from .._engine.keys import KeyContext
from .._engine.offer import Offer
from .._engine.offer_budget import OfferBudget
from .._engine.orders import RankInfo, Send, SourceAddresses, StepOrders, WorkerReport
from ._holds import BlockHolds
from ._shared_state import BlockTables, SharedState

# A router forwards an offer, and a peer reads one, in far less than this.
_GRACE_SECONDS = 3


class OfferState(Enum):
    FILLING = auto()
    """Prefill has yet to compute some of the tokens."""
    READY = auto()
    RECALLED = auto()
    """It will end, at once unless a peer has claimed it."""
    ENDED = auto()


@dataclass
class OpenOffer:
    number: int
    """That of its `Send` order."""
    key: str
    starts: dict[str, int]
    blocks: list[int]
    is_turn: bool
    state: OfferState
    state_since: float = field(default_factory=time.monotonic)
    expired: bool = False
    """Whether its lease ran out on any rank."""

    def enter(self, state: OfferState) -> None:
        self.state, self.state_since = state, time.monotonic()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.state_since >= _GRACE_SECONDS


class OpenOffers:
    """Opens offers within the `OfferBudget`, and recalls unclaimed ones when room runs out."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._groups = shared, shared.groups
        pools = shared.groups.pools
        self.holds = BlockHolds(pools, len(shared.ranks))
        self.budget = OfferBudget(int(shared.options.offer_share * pools.smallest_capacity))
        self.set_addresses(shared.ranks)
        self._open: dict[int, OpenOffer] = {}  # By number, oldest first.
        self._sends: list[Send] = []
        self._recalls: list[str] = []
        self._cancels: list[int] = []
        self._lacks_room = False
        shared.metrics.set("offer_blocks_limit", self.budget.limit)

    def set_addresses(self, ranks: Sequence[RankInfo]) -> None:
        """Offers name these from now on."""
        self._sources: SourceAddresses = defaultdict(list)
        for rank in ranks:
            for section in rank.specs:
                self._sources[section.name].append(rank.address)

    def reserve(self, request_id: str, blocks: int) -> bool:
        """Whether the budget has room for the request's offer. If not, offers are recalled."""
        fits = self.budget.reserve(request_id, blocks)
        self._lacks_room |= not fits
        return fits

    def open(
        self,
        request_id: str,
        tables: BlockTables,
        tokens: int,
        *,
        ready: bool = True,
        keep_seconds: float | None = None,
    ) -> OpenOffer | None:
        """Returns None if the budget has no room. With `keep_seconds`, the offer is a turn's."""
        span_specs = self._groups.spans_to_offer(request_id, tables, tokens)
        blocks = self._groups.blocks_of(span_specs)
        if not self.budget.hold(request_id, blocks):
            return None
        key, number = secrets.token_hex(16), next(self._shared.numbers)
        starts = {span_spec.section.name: span_spec.tokens.start for span_spec in span_specs}
        state = OfferState.READY if ready else OfferState.FILLING
        self._open[number] = OpenOffer(number, key, starts, blocks, keep_seconds is not None, state)
        self.holds.add(number, blocks, self._close)
        adapter = self._shared.identities[request_id].adapter
        self._sends.append(Send(number, span_specs, key, adapter, ready, keep_seconds))
        self._shared.metrics.count("offers_made")
        return self._open[number]

    def sign(self, offer: Offer, context: KeyContext, held: OpenOffer | None, lease: float) -> str:
        """Without `held`, the signed offer describes a prompt and names no blocks."""
        if held is not None:
            offer = replace(
                offer,
                key=held.key,
                model=context.model,
                adapter=context.adapter,
                lease=lease,
                sources=dict(self._sources),
                starts=held.starts,
            )
        return offer.write(self._shared.options.secret.for_offers)

    def recall(self, offer: OpenOffer) -> None:
        if offer.state is OfferState.READY:
            offer.enter(OfferState.RECALLED)
            self._recalls.append(offer.key)

    def cancel(self, offer: OpenOffer) -> None:
        """Ends the offer even if a peer is reading it."""
        self._cancels.append(offer.number)

    def make_room_for(self, request: Request) -> None:
        """For a request that vLLM did not start: if it lacks blocks, recalls unclaimed offers."""
        if self._open:
            needed = self._groups.blocks_to_offer(request.num_tokens)
            self._lacks_room |= self._groups.pools.fewest_free < needed

    def recall_oldest_turn(self) -> bool:
        """For a running request that lacks a block. Whether a turn will soon give up its own."""
        for offer in self._open.values():
            if offer.is_turn:
                self.recall(offer)
                if not offer.is_overdue:
                    return True
        return False

    def add_orders(self, orders: StepOrders) -> None:
        if self._lacks_room:
            self._lacks_room = False
            for offer in self._open.values():
                if offer.is_turn or offer.is_overdue:
                    self.recall(offer)
        orders.sends, self._sends = self._sends, []
        orders.recalls, self._recalls = self._recalls, []
        orders.cancels, self._cancels = self._cancels, []

    def handle_report(self, report: WorkerReport) -> None:
        for number in report.expired & self._open.keys():
            self._open[number].expired = True
        self.holds.handle_report(report.ended)

    def record_metrics(self) -> None:
        self._shared.metrics.set("offer_blocks", self.budget.held_blocks)

    def _close(self, number: int) -> None:
        offer = self._open.pop(number)
        offer.enter(OfferState.ENDED)
        self.budget.release(offer.blocks)
        if offer.expired and not offer.is_turn:
            self._shared.metrics.count("offers_expired")
