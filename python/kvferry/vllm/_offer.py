"""What prefill tells decode through `kv_transfer_params`.

That passes through the proxy and the public API, so it is signed: a client who does not know the
secret cannot make an engine connect to an address of their choice.
"""

from __future__ import annotations

import hmac
import json
from dataclasses import asdict, dataclass

from .._errors import Mismatch
from ._messages import Sources

_VERSION = 1


def _signature(body: str, secret: str) -> bytes:
    return hmac.new(secret.encode(), body.encode(errors="replace"), "sha256").hexdigest().encode()


@dataclass(frozen=True)
class Offer:
    key: str
    tokens: int
    prompt: str
    """A digest of those tokens."""
    images: str
    """A digest of the prompt's images, if it has any."""
    sources: Sources
    starts: dict[str, int]
    """By a section's name, its first token: a window has lost those before."""

    def write(self, secret: str) -> str:
        """As one string, which no proxy rewrites as it may rewrite numbers."""
        body = json.dumps({"version": _VERSION, **asdict(self)}, separators=(",", ":"))
        return f"{_signature(body, secret).decode()}.{body}"

    @staticmethod
    def read(text: object, secret: str) -> Offer:
        signature, _, body = str(text).partition(".")
        if not hmac.compare_digest(signature.encode(errors="replace"), _signature(body, secret)):
            raise Mismatch("the offer's signature is wrong; do the two engines' secrets differ?")
        match _parsed(body):
            case {"version": version} if version != _VERSION:
                raise Mismatch(f"the offer has version {version!r}; expected {_VERSION}")
            case {
                "key": str(key),
                "tokens": int(tokens),
                "prompt": str(prompt),
                "images": str(images),
                "sources": dict(sources),
                "starts": dict(starts),
            }:
                listed = all(isinstance(addresses, list) for addresses in sources.values())
                if tokens > 0 and listed and all(type(start) is int for start in starts.values()):
                    return Offer(key, tokens, prompt, images, sources, starts)
        raise Mismatch("the offer is malformed")


def _parsed(body: str) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None
