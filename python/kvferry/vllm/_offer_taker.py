"""The scheduler's side of taking offers: prefill's in decode, or a finished turn's in prefill."""

import secrets
import time
from dataclasses import dataclass, replace

from vllm.v1.request import Request

from .._engine import logger
from .._engine.announcements import AwaitedOffer, is_ticket
from .._engine.keys import KeyContext, media_contents, media_names, prefix_digests, prompt_digest
from .._engine.offer import RENEWALS_PER_LEASE, Offer, claimed_media_end
from .._engine.orders import Receive, RemoteOffer, StepOrders
from .._errors import Error, Mismatch
from ._context import isolate_request, tokens_of
from ._identity_tracker import RequestIdentity
from ._optional import not_none
from ._shared_state import BlockTables, SharedState, asks_for, shared_id

_REMEMBERED_KEYS = 16384


@dataclass
class _AcceptedOffer:
    """An offer that a request will read or is reading."""

    offer: Offer
    reading: bool = False
    renew_at: float = 0

    @property
    def remote(self) -> RemoteOffer:
        return RemoteOffer(self.offer.key, self.offer.sources)

    @property
    def is_renewed(self) -> bool:
        """A renewal bars a recall. Prefill may be waiting for room that only decode can make, and
        decode for the blocks of a turn, so a turn is renewed only while it is being read."""
        return self.reading or not self.offer.prefixes

    def schedule_renewal(self, now: float) -> None:
        self.renew_at = now + self.offer.lease / RENEWALS_PER_LEASE


def _may_equal(one: str, other: str) -> bool:
    """An empty digest matches any: an engine may have only images' placeholders or names."""
    return one == other or not one or not other


def _fits(offer: Offer, request: Request, context: KeyContext) -> bool:
    return (
        offer.tokens < request.num_tokens
        and offer.prompt == prompt_digest(context, tokens_of(request)[: offer.tokens])
        and _may_equal(offer.media, media_names(context))
        and _may_equal(offer.media_contents, media_contents(context))
        and (bool(offer.media) or not context.media)
    )


class OfferTaker:
    """Turns the offers that requests carry into receives, renewals and declines."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self.beside_others = False
        """Under `MultiConnector`, a request's parameters may be meant for another connector."""
        self._awaited: dict[str, AwaitedOffer] = {}
        self._accepted: dict[str, _AcceptedOffer] = {}
        # An offer can be read only once, but parallel samples all carry the same offer. The first
        # request reads it, and the others wait for that request.
        self._request_by_offer: dict[str, str] = {}
        self._waiting_for: dict[str, str] = {}
        self._missing_media_end: dict[str, int] = {}
        self._receives: list[Receive] = []
        self._declines: list[RemoteOffer] = []

    def add_request(self, request: Request, context: KeyContext) -> None:
        """Checks and accepts the request's offer, if any. May change the request's cache salt."""
        if asks_for(request, "do_remote_decode") and asks_for(request, "kvferry"):
            self._accept_turn(request, context)
        if not asks_for(request, "do_remote_prefill"):
            return
        params = not_none(request.kv_transfer_params)
        text, ticket = params.get("kvferry"), params.get("remote_engine_id")
        if text is not None:
            if is_ticket(ticket):
                self._shared.announcements.decline(ticket, shared_id(request))
            self._accept(request, context, text)
        elif is_ticket(ticket):
            self._await_offer(request, ticket, str(params.get("remote_request_id")))
        elif not self.beside_others:
            self._refuse(request, "signature", "its kv_transfer_params lack the field kvferry")

    def poll_announcement(self, request: Request, context: KeyContext) -> bool:
        """False while the request waits for prefill to announce its offer."""
        if (awaited := self._awaited.get(request.request_id)) is None:
            return True
        if not awaited.handle.done():
            return False
        del self._awaited[request.request_id]
        if (error := awaited.handle.error) is not None:
            self._refuse(request, "announcement", f"prefill has announced none: {error}")
        else:
            self._accept(request, context, awaited.handle.meta.decode(errors="replace"))
        return True

    def _await_offer(self, request: Request, ticket: object, routers_id: str) -> None:
        if routers_id not in request.request_id:
            reason = "this endpoint ignores X-Request-Id, so the engines have no id in common"
            return self._refuse(request, "announcement", reason)
        try:
            awaited = self._shared.announcements.await_offer(ticket, shared_id(request))
        except Error as error:
            label = "signature" if isinstance(error, Mismatch) else "announcement"
            return self._refuse(request, label, str(error))
        self._awaited[request.request_id] = awaited

    def _accept_turn(self, request: Request, context: KeyContext) -> None:
        """Accepts the longest prefix that the prompt has in common with an earlier turn."""
        text = not_none(request.kv_transfer_params)["kvferry"]
        try:
            offer = Offer.read(text, self._shared.options.secret.for_offers)
        except Mismatch as error:
            return self._refuse(request, "signature", str(error))
        if not offer.prefixes or not self._claim(offer, request.request_id):
            return
        lengths = [int(length) for length in offer.prefixes if int(length) < request.num_tokens]
        lookahead = self._shared.config.num_hash_lookahead_tokens
        own = prefix_digests(context, tokens_of(request), lengths, lookahead)
        common = max((int(length) for length, _ in own.items() & offer.prefixes.items()), default=0)
        self._accepted[request.request_id] = _AcceptedOffer(replace(offer, tokens=common))
        if not common:
            self._refuse(request, "prompt", "the earlier turn had another prompt or cache salt")
            self.decline(request.request_id)

    def _claim(self, offer: Offer, request_id: str) -> bool:
        """False if another request has brought the same offer before."""
        if offer.key in self._request_by_offer:
            return False
        self._request_by_offer[offer.key] = request_id
        if len(self._request_by_offer) > _REMEMBERED_KEYS:
            del self._request_by_offer[next(iter(self._request_by_offer))]
        return True

    def _accept(self, request: Request, context: KeyContext, text: object) -> None:
        request_id = request.request_id
        try:
            offer = Offer.read(text, self._shared.options.secret.for_offers)
        except Mismatch as error:
            self._note_missing_media(request, claimed_media_end(text), "")
            return self._refuse(request, "signature", str(error))
        fits = bool(offer.key) and _fits(offer, request, context)
        self._note_missing_media(request, offer.media_end, offer.key if fits else "")
        if not offer.key:
            return
        if not fits:
            self._refuse(request, "prompt", "prefill had another prompt, image or cache salt")
        if not self._claim(offer, request_id):
            if fits:
                self._waiting_for[request_id] = self._request_by_offer[offer.key]
                logger.info("Request %r brings an offer that another request has taken", request_id)
            return
        self._accepted[request_id] = _AcceptedOffer(offer)
        if not fits:
            self.decline(request_id)

    def has_offer(self, request_id: str) -> bool:
        return request_id in self._accepted or request_id in self._awaited

    def must_wait(self, request_id: str) -> bool:
        """Whether another request is loading the same offer into the prefix cache."""
        owner = self._waiting_for.get(request_id)
        return owner != request_id and owner in self._accepted

    def offered_tokens(self, identity: RequestIdentity) -> int:
        """The tokens on offer, or 0. Declines an offer from other weights or another adapter."""
        request_id, context = identity.request.request_id, identity.context
        if (accepted := self._accepted.get(request_id)) is None:
            return 0
        offer = accepted.offer
        # This engine has truncated the prompt in order to offer it in turn.
        if offer.tokens >= identity.request.num_tokens:
            self._refuse(identity.request, "prompt", "the request asks for a prefill here too")
            self.decline(request_id)
            return 0
        if offer.model != context.model:
            reason = f"prefill's model is {offer.model}, and this engine's is {context.model}"
        elif offer.adapter != context.adapter or not identity.readable:
            reason = "prefill had another adapter, or other files of it"
        else:
            return offer.tokens
        self._refuse(identity.request, "identity", reason)
        self.decline(request_id)
        return 0

    def lacks_media(self, request_id: str, start: int) -> bool:
        """Whether computing from `start` would need an image that only prefill was given."""
        return start < self._missing_media_end.get(request_id, 0)

    def receive(self, request_id: str, tables: BlockTables, tokens: range) -> None:
        accepted, groups = self._accepted[request_id], self._shared.groups
        accepted.reading = True
        accepted.schedule_renewal(time.monotonic())
        starts = {
            section: accepted.offer.starts.get(section.name, 0) for section in groups.sections
        }
        span_specs = groups.spans_to_load(request_id, starts, tables, tokens)
        self._receives.append(
            Receive(next(self._shared.numbers), span_specs, request_id, *accepted.remote)
        )

    def decline(self, request_id: str) -> None:
        if (accepted := self._accepted.pop(request_id, None)) is not None and not accepted.reading:
            self._declines.append(accepted.remote)

    def on_load_finished(self, request_id: str) -> None:
        if request_id in self._accepted and self._accepted[request_id].reading:
            del self._accepted[request_id]

    def finish_request(self, request_id: str) -> None:
        self.decline(request_id)
        self._waiting_for.pop(request_id, None)
        if (awaited := self._awaited.pop(request_id, None)) is not None:
            awaited.handle.cancel()
        self._missing_media_end.pop(request_id, None)

    def add_orders(self, orders: StepOrders) -> None:
        now = time.monotonic()
        for awaited in self._awaited.values():
            self._shared.announcements.renew(awaited)
        for accepted in self._accepted.values():
            if accepted.is_renewed and now >= accepted.renew_at:
                accepted.schedule_renewal(now)
                orders.renewals.append(accepted.remote)
        orders.receives, self._receives = self._receives, []
        orders.declines, self._declines = self._declines, []

    def _note_missing_media(self, request: Request, end: int, key: str) -> None:
        """Isolates a request that has only placeholders, since those are equal for all images."""
        if end > 0 and not request.mm_features:
            self._missing_media_end[request.request_id] = end
            isolate_request(request, key or secrets.token_hex(16))

    def _refuse(self, request: Request, label: str, reason: str) -> None:
        # vLLM passes on already aborted requests only so that their offers are freed.
        if not request.abort_immediately:
            self._shared.metrics.count("offers_refused", label)
            logger.warning(
                "kvferry refuses the offer of request %r: %s", request.request_id, reason
            )
