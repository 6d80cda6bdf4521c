"""The scheduler's side of a decode engine: it checks, renews and takes prefill's offers."""

import secrets
import time
from dataclasses import dataclass

from vllm.v1.request import Request

from .._engine import logger
from .._engine.keys import Context, media_contents, media_names, prompt_digest
from .._engine.offer import Offer, claimed_media_end
from .._engine.orders import Orders, Receive, RemoteOffer
from .._errors import Mismatch
from ._context import set_apart, tokens_of
from ._naming import Named
from ._optional import present
from ._shared import Shared, Tables, asks_for

_REMEMBERED_KEYS = 16384
_RENEWALS_IN_A_LEASE = 4


@dataclass
class _Claim:
    """An offer that a request is waiting for, or is reading."""

    offer: Offer
    reading: bool = False
    renew_at: float = 0

    @property
    def remote(self) -> RemoteOffer:
        return RemoteOffer(self.offer.key, self.offer.sources)

    def schedule_renewal(self, now: float) -> None:
        self.renew_at = now + self.offer.lease / _RENEWALS_IN_A_LEASE


def _may_equal(one: str, other: str) -> bool:
    """An engine may have been given only the placeholders of images, or only their names."""
    return one == other or not one or not other


def _fits(offer: Offer, request: Request, context: Context) -> bool:
    return (
        offer.tokens < request.num_tokens
        and offer.prompt == prompt_digest(context, tokens_of(request)[: offer.tokens])
        and _may_equal(offer.media, media_names(context))
        and _may_equal(offer.media_contents, media_contents(context))
        and (bool(offer.media) or not context.media)
    )


class Decode:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._claims: dict[str, _Claim] = {}
        # An offer serves one request, but parallel samples all bring the same.
        self._takers: dict[str, str] = {}
        self._behind: dict[str, str] = {}
        self._missing_media_end: dict[str, int] = {}
        self._receives: list[Receive] = []
        self._declines: list[RemoteOffer] = []

    def admit(self, request: Request, context: Context) -> None:
        """It may give the request another salt."""
        if not asks_for(request, "do_remote_prefill"):
            return
        name, text = request.request_id, present(request.kv_transfer_params).get("kvferry")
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
        if offer.key in self._takers:
            if fits:
                self._behind[name] = self._takers[offer.key]
                logger.info("Request %r brings an offer that another request has taken", name)
            return
        self._takers[offer.key] = name
        if len(self._takers) > _REMEMBERED_KEYS:
            del self._takers[next(iter(self._takers))]
        self._claims[name] = _Claim(offer)
        if not fits:
            self.decline(name)

    def has_offer(self, name: str) -> bool:
        return name in self._claims

    def must_wait(self, name: str) -> bool:
        """For the request that takes its offer, whose blocks the prefix cache will then have."""
        taker = self._behind.get(name)
        return taker != name and taker in self._claims

    def offered_tokens(self, named: Named) -> int:
        """Declines an offer that other weights have computed than this engine has now."""
        name, context = named.request.request_id, named.context
        if (claim := self._claims.get(name)) is None:
            return 0
        offer = claim.offer
        if offer.tokens >= named.request.num_tokens:  # This engine has cut it short to offer it.
            self._refuse(named.request, "prompt", "the request asks for a prefill here too")
            self.decline(name)
            return 0
        if offer.model != context.model:
            reason = f"prefill's model is {offer.model}, and this engine's is {context.model}"
        elif offer.adapter != context.adapter or not named.readable:
            reason = "prefill had another adapter, or other files of it"
        else:
            return offer.tokens
        self._refuse(named.request, "identity", reason)
        self.decline(name)
        return 0

    def lacks_media(self, name: str, start: int) -> bool:
        """Whether computing from `start` would need an image that only prefill was given."""
        return start < self._missing_media_end.get(name, 0)

    def receive(self, name: str, tables: Tables, tokens: range) -> None:
        claim, groups = self._claims[name], self._shared.groups
        claim.reading = True
        claim.schedule_renewal(time.monotonic())
        starts = {section: claim.offer.starts.get(section.name, 0) for section in groups.sections}
        places = groups.to_load(name, starts, tables, tokens)
        self._receives.append(Receive(next(self._shared.numbers), places, name, *claim.remote))

    def decline(self, name: str) -> None:
        if (claim := self._claims.pop(name, None)) is not None and not claim.reading:
            self._declines.append(claim.remote)

    def loaded(self, name: str) -> None:
        if name in self._claims and self._claims[name].reading:
            del self._claims[name]

    def finish(self, name: str) -> None:
        self.decline(name)
        self._behind.pop(name, None)
        self._missing_media_end.pop(name, None)

    def order(self, orders: Orders) -> None:
        now = time.monotonic()
        for claim in self._claims.values():
            if now >= claim.renew_at:
                claim.schedule_renewal(now)
                orders.renewals.append(claim.remote)
        orders.receives, self._receives = self._receives, []
        orders.declines, self._declines = self._declines, []

    def _note_missing_media(self, request: Request, end: int, key: str) -> None:
        """Such a request has only placeholders, which are the same for other images."""
        if end > 0 and not request.mm_features:
            self._missing_media_end[request.request_id] = end
            set_apart(request, key or secrets.token_hex(16))

    def _refuse(self, request: Request, label: str, reason: str) -> None:
        if not request.abort_immediately:  # vLLM passes those on only to have their offers freed.
            self._shared.metrics.count("offers_refused", label)
            logger.warning(
                "kvferry refuses the offer of request %r: %s", request.request_id, reason
            )
