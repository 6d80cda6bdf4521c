"""A request's page keys, as docs/store-format.md specifies. They are equal in every engine."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._keys import page_keys
from .identity import digest_of, encode

Tokens = NDArray[np.int64]

_RECIPE = "kvferry-request-1"
_DIGEST_PAGE_TOKENS = 256
PREFIX_STEP_TOKENS = 64


class MediaItem(NamedTuple):
    """An image, a sound or a video. Its placeholder tokens do not depend on its contents."""

    start: int
    length: int
    name: str
    """A digest of the engine's id for the item, which a client may have chosen."""
    content: str
    """A digest of the item's processed inputs; empty if the scheduler lacks them."""


@dataclass(frozen=True)
class KeyContext:
    """Everything that a request's cache depends on, apart from its token ids."""

    model: str = ""
    adapter: str = ""
    salt: str = ""
    media: tuple[MediaItem, ...] = ()
    embeddings: Callable[[int, int], str] | None = field(default=None, compare=False)
    """Gives the digest of the prompt embeddings between two positions, or "" if there are none."""


class RequestKeys:
    """A request's page keys, extended as the request grows.

    `lookahead` is the number of later tokens that a draft model's row depends on.
    """

    def __init__(self, context: KeyContext, page_tokens: int, lookahead: int = 0) -> None:
        self.context, self._page_tokens, self._lookahead = context, page_tokens, lookahead
        self._salt = encode([_RECIPE, context.model, context.adapter, context.salt])
        self._keys: list[bytes] = []

    def up_to(self, stop: int, read_tokens: Callable[[], Tokens]) -> list[bytes]:
        """The keys of the whole pages before `stop`. The request needs the lookahead tokens too."""
        pages = stop // self._page_tokens
        if pages > len(self._keys):
            self._extend(read_tokens())
        return self._keys[:pages]

    def _extend(self, tokens: Tokens) -> None:
        size, lookahead = self._page_tokens, self._lookahead
        pages = range(len(self._keys), (len(tokens) - lookahead) // size)
        media: dict[int, list[MediaItem]] = {}
        for item in self.context.media:
            for page in range(max(0, item.start - lookahead) // size, item.start // size + 1):
                media.setdefault(page, []).append(item)
        embeddings, extra = self.context.embeddings, {}
        for page in pages if lookahead or embeddings else media.keys() & pages:
            start, stop = page * size, (page + 1) * size
            items = media.get(page, [])
            embedded = embeddings(start, stop + lookahead) if embeddings else ""
            following = tokens[stop : stop + lookahead].tolist()
            if items or embedded:
                extra[start] = encode([items, embedded, following])
            elif following:
                # Equal to `encode`, but faster. With a draft model, every page takes this branch.
                extra[start] = f'[[],"",{following}]'.replace(" ", "").encode()
        self._keys = page_keys(
            tokens[: pages.stop * size], size, salt=self._salt, extra=extra, known=self._keys
        )


def media_names(context: KeyContext) -> str:
    """A digest of the media items' positions and names; empty if the request has no media."""
    positions = [(item.start, item.length, item.name) for item in context.media]
    return digest_of(positions) if positions else ""


def media_contents(context: KeyContext) -> str:
    """A digest of the media items' contents; empty unless all of them are known."""
    contents = [item.content for item in context.media]
    return digest_of(contents) if contents and all(contents) else ""


def prompt_digest(context: KeyContext, tokens: Tokens) -> str:
    """A digest of all `tokens`, the salt and the embeddings.

    The model, the adapter and the media have fields of their own in an offer.
    """
    padding = _DIGEST_PAGE_TOKENS - len(tokens) % _DIGEST_PAGE_TOKENS
    padded = np.pad(tokens, (0, padding), constant_values=-1)
    bare = KeyContext(salt=context.salt)
    if embeddings := context.embeddings:
        bare = replace(bare, embeddings=lambda a, b: embeddings(a, min(b, len(tokens))))
    return RequestKeys(bare, _DIGEST_PAGE_TOKENS).up_to(len(padded), lambda: padded)[-1].hex()


def prefix_digests(
    context: KeyContext, tokens: Tokens, lengths: Collection[int], lookahead: int
) -> dict[str, str]:
    """A digest of each prefix of these lengths that `tokens` have, by the length as text.

    The lengths are multiples of `PREFIX_STEP_TOKENS`. The model and the adapter do not count.
    """
    pages = RequestKeys(replace(context, model="", adapter=""), PREFIX_STEP_TOKENS, lookahead)
    keys = pages.up_to(max(lengths, default=0), lambda: tokens)
    return {
        str(length): keys[length // PREFIX_STEP_TOKENS - 1][-16:].hex()
        for length in lengths
        if 0 < length <= len(keys) * PREFIX_STEP_TOKENS
    }
