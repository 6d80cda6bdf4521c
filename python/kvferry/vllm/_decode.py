"""The scheduler's side of a decode engine: it checks, renews and takes prefill's offers."""

import secrets
import time
from dataclasses import dataclass

from vllm.v1.request import Request

from .._engine import logger
from .._engine.keys import KeyContext, media_contents, media_names, prompt_digest
from .._engine.offer import Offer, claimed_media_end
from .._engine.orders import Receive, RemoteOffer, StepOrders
from .._errors import Mismatch
from ._context import isolate_request, tokens_of
from ._identity_tracker import RequestIdentity
from ._optional import not_none
from ._shared_state import BlockTables, SharedState, asks_for

_REMEMBERED_KEYS = 16384
_RENEWALS_PER_LEASE = 4


@dataclass
class _AcceptedOffer:
    """An offer that a request will read or is reading. Its lease is renewed meanwhile."""

    offer: Offer
    reading: bool = False
    renew_at: float = 0

    @property
    def remote(self) -> RemoteOffer:
        return RemoteOffer(self.offer.key, self.offer.sources)

    def schedule_renewal(self, now: float) -> None:
        self.renew_at = now + self.offer.lease / _RENEWALS_PER_LEASE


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


class DecodeScheduler:
    """Turns the offers that requests carry into receives, renewals and declines."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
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
        if not asks_for(request, "do_remote_prefill"):
            return
        request_id, text = request.request_id, not_none(request.kv_transfer_params).get("kvferry")
        if text is None:
            if self._shared.transfer_config.kv_connector != "MultiConnector":
                self._refuse(request, "signature", "its kv_transfer_params lack the field kvferry")
            return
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
        if offer.key in self._request_by_offer:
            if fits:
                self._waiting_for[request_id] = self._request_by_offer[offer.key]
                logger.info("Request %r brings an offer that another request has taken", request_id)
            return
        self._request_by_offer[offer.key] = request_id
        if len(self._request_by_offer) > _REMEMBERED_KEYS:
            del self._request_by_offer[next(iter(self._request_by_offer))]
        self._accepted[request_id] = _AcceptedOffer(offer)
        if not fits:
            self.decline(request_id)

    def has_offer(self, request_id: str) -> bool:
        return request_id in self._accepted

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
        self._missing_media_end.pop(request_id, None)

    def add_orders(self, orders: StepOrders) -> None:
        now = time.monotonic()
        for accepted in self._accepted.values():
            if now >= accepted.renew_at:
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
