"""A request's page keys, by the recipe in docs/store-format.md. Every engine makes the same."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._keys import page_keys
from .identity import digest_of, encode

Tokens = NDArray[np.int64]

_RECIPE = "kvferry-request-1"
_DIGEST_PAGE_TOKENS = 256


class MediaItem(NamedTuple):
    """An image, a sound or a video, whose placeholder tokens are the same for any other."""

    start: int
    length: int
    name: str
    """A digest of the engine's id for it, which a client may have chosen."""
    content: str
    """A digest of the model's inputs for it; empty if the scheduler lacks them."""


@dataclass(frozen=True)
class KeyContext:
    """All that a request's cache depends on, apart from its token ids."""

    model: str = ""
    adapter: str = ""
    salt: str = ""
    media: tuple[MediaItem, ...] = ()
    embeddings: Callable[[int, int], str] | None = field(default=None, compare=False)
    """The digest of the given embeddings between two positions; empty if there are none."""


class RequestKeys:
    """Grows with the request. `lookahead` is how many later tokens a draft model's row reads."""

    def __init__(self, context: KeyContext, page_tokens: int, lookahead: int = 0) -> None:
        self.context, self._page_tokens, self._lookahead = context, page_tokens, lookahead
        self._salt = encode([_RECIPE, context.model, context.adapter, context.salt])
        self._keys: list[bytes] = []

    def up_to(self, stop: int, read_tokens: Callable[[], Tokens]) -> list[bytes]:
        """The keys of the whole pages before `stop`. The request must have the lookahead too."""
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
            elif following:  # The same JSON. With a draft it is on every page, and this is faster.
                extra[start] = f'[[],"",{following}]'.replace(" ", "").encode()
        self._keys = page_keys(
            tokens[: pages.stop * size], size, salt=self._salt, extra=extra, known=self._keys
        )


def media_names(context: KeyContext) -> str:
    """Empty if the request has no media."""
    positions = [(item.start, item.length, item.name) for item in context.media]
    return digest_of(positions) if positions else ""


def media_contents(context: KeyContext) -> str:
    """Empty unless the contents of all of them are known."""
    contents = [item.content for item in context.media]
    return digest_of(contents) if contents and all(contents) else ""


def prompt_digest(context: KeyContext, tokens: Tokens) -> str:
    """Of all these tokens, with the salt and the embeddings. An offer names the rest apart."""
    padding = _DIGEST_PAGE_TOKENS - len(tokens) % _DIGEST_PAGE_TOKENS
    padded = np.pad(tokens, (0, padding), constant_values=-1)
    bare = KeyContext(salt=context.salt)
    if embeddings := context.embeddings:
        bare = replace(bare, embeddings=lambda a, b: embeddings(a, min(b, len(tokens))))
    return RequestKeys(bare, _DIGEST_PAGE_TOKENS).up_to(len(padded), lambda: padded)[-1].hex()
