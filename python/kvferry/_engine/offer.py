"""The signed message in which prefill tells decode where a request's cache is.

An offer passes through a router and the public API. The signature keeps a client from making an
engine connect to an address of the client's choice, and from passing one prompt's cache off as
another's.
"""

from __future__ import annotations

import hmac
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .._errors import Mismatch
from .orders import SourceAddresses

RENEWALS_PER_LEASE = 4
# Limits the life of an offer that a decode engine renews forever.
MAX_OFFER_SECONDS = 3600
_VERSION = 2


def _signature(body: str, key: bytes) -> str:
    return hmac.digest(key, body.encode(errors="replace"), "sha256").hex()


def sign(body: str, key: bytes) -> str:
    return f"{_signature(body, key)}.{body}"


def verified(text: object, key: bytes) -> str:
    """The body of a text that `sign` has made."""
    signature, _, body = str(text).partition(".")
    expected = _signature(body, key).encode()
    if not hmac.compare_digest(signature.encode(errors="replace"), expected):
        raise Mismatch(
            "its signature is wrong: a client or proxy has changed it, "
            "or the engines' secrets differ"
        )
    return body


@dataclass(frozen=True)
class Offer:
    tokens: int
    prompt: str
    """A digest of the first `tokens` tokens, with the request's salt and embeddings."""
    media: str
    """A digest of the names of the prompt's images, sounds and videos; empty if it has none."""
    media_contents: str
    """A digest of the media's contents; empty unless prefill knows all of them."""
    media_end: int
    """The position after the last media placeholder token."""
    key: str = ""
    """The transfer's key. If prefill holds no blocks, this and the fields below are empty."""
    model: str = ""
    adapter: str = ""
    lease: float = 0
    """The seconds for which prefill holds the blocks after each renewal."""
    sources: SourceAddresses = field(default_factory=dict)
    starts: dict[str, int] = field(default_factory=dict)
    """The first offered token, by section name. A sliding window has dropped earlier tokens."""
    prefixes: dict[str, str] = field(default_factory=dict)
    """For a finished turn, which the next prompt may repeat only in part: `prefix_digests`."""

    def write(self, key: bytes) -> str:
        """Signs and encodes the offer as one string, because a router may rewrite JSON numbers."""
        body = json.dumps({"version": _VERSION, **asdict(self)}, separators=(",", ":"))
        return sign(body, key)

    @staticmethod
    def read(text: object, key: bytes) -> Offer:
        if not (body := verified(text, key)).startswith("{"):
            raise Mismatch("it is no offer")
        fields = json.loads(body)
        if (version := fields.pop("version")) != _VERSION:
            raise Mismatch(f"it has version {version}; expected {_VERSION}")
        # A later release may add fields.
        return Offer(**{name: fields[name] for name in fields.keys() & Offer.__annotations__})


def claimed_media_end(text: object) -> int:
    """Reads `media_end` without checking the signature, or returns 0.

    That is safe, because a forged value can only fail the request that carries it.
    """
    try:
        fields: Any = json.loads(str(text).partition(".")[2])
        return int(fields["media_end"])
    except (ValueError, RecursionError, LookupError, TypeError, OverflowError):
        return 0
