"""Carries offers from scheduler to scheduler, for a router that does not wait for prefill's answer.

Such a router gives decode only prefill's **ticket**, which it has kept from an earlier answer, and
gives both engines the same request id. Prefill announces the offer under that id.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._agent import Agent
from .._cache import Cache, Plane, Span
from .._errors import Error, Mismatch
from .._handle import Handle
from .identity import digest_of
from .offer import MAX_OFFER_SECONDS, RENEWALS_PER_LEASE, sign, verified
from .options import ConnectorOptions, start_agent

_TICKET = "ticket "
_SHARED_OPTIONS = ("listen", "advertise")
# Prefill promises an offer as soon as it has the request. Without a promise after this long, the
# router has most likely given the request to another engine.
_MAX_SECONDS_TO_PROMISE = 5


def token_span() -> Span:
    """A transfer needs some cells, though only its `meta` matters here."""
    plane = Plane("announcement", [np.zeros((1, 1), np.uint8)], axes="block dim", replicated=True)
    return Cache([plane]).span([0], 1)


def is_ticket(text: object) -> bool:
    return str(text).partition(".")[2].startswith(_TICKET)


@dataclass
class AwaitedOffer:
    handle: Handle
    key: str
    address: str
    lease: float
    renew_at: float = 0


class Announcements:
    """A scheduler's own agent, which starts on first use."""

    def __init__(self, options: ConnectorOptions) -> None:
        self._options = options
        self._open: dict[str, Handle] = {}

    @cached_property
    def _agent(self) -> Agent:
        given = self._options.agent
        shared = {name: value for name, value in given.items() if name in _SHARED_OPTIONS}
        timeout = min(self._options.timeout, _MAX_SECONDS_TO_PROMISE)
        own = {"transport": "tcp", "arena_bytes": 1 << 20, "timeout": timeout}
        return start_agent(self._options, shared | own)

    @property
    def address(self) -> str:
        return self._agent.address

    def ticket(self) -> str:
        """It is signed, so that a client cannot make decode connect to an address of its choice."""
        body = f"{_TICKET}{self.address} {self._options.ttl}"
        return sign(body, self._options.secret.for_offers)

    def promise(self, request: str, shared_id: str) -> None:
        """Lets decode wait for the request's offer, for as long as it renews its interest."""
        with suppress(Error):  # The id was used before. Decode then computes the prompt.
            self._open[request] = self._agent.send(
                digest_of(shared_id),
                token_span(),
                ttl=self._options.ttl,
                max_ttl=MAX_OFFER_SECONDS,
                ready=False,
            )

    def is_promised(self, request: str) -> bool:
        return request in self._open

    def announce(self, request: str, offer: str) -> None:
        if (handle := self._open.pop(request, None)) is not None:
            handle.ready(meta=offer.encode())

    def withdraw(self, request: str) -> None:
        if (handle := self._open.pop(request, None)) is not None:
            handle.cancel()

    def await_offer(self, ticket: object, shared_id: str) -> AwaitedOffer:
        address, lease = self._read(ticket)
        key = digest_of(shared_id)
        return AwaitedOffer(self._agent.receive(key, token_span(), address), key, address, lease)

    def renew(self, awaited: AwaitedOffer) -> None:
        if (now := time.monotonic()) >= awaited.renew_at:
            awaited.renew_at = now + awaited.lease / RENEWALS_PER_LEASE
            with suppress(Error):  # The receive fails for the same cause.
                self._agent.renew(awaited.key, awaited.address)

    def decline(self, ticket: object, shared_id: str) -> None:
        """For a request that has brought its offer along."""
        with suppress(Error):  # The announcement then expires.
            self._agent.decline(digest_of(shared_id), self._read(ticket)[0])

    def close(self) -> None:
        if "_agent" in vars(self):
            self._agent.close()

    def _read(self, ticket: object) -> tuple[str, float]:
        if not is_ticket(ticket):
            raise Mismatch("its remote_engine_id is no ticket of kvferry's")
        _, address, lease = verified(ticket, self._options.secret.for_offers).split()
        return address, float(lease)
