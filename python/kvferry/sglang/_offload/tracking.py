"""What the linker remembers about one request: its keys, its lookup, and what it has put."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..._engine.keys import RequestKeys
from ..._engine.lookup import StoreLookup
from ..._errors import InvalidArgument
from .._rank import Rank
from .._requests import key_context, tokens_of
from .store import LinkedStore


class TrackedRequest:
    """It is the request's member `kvferry_offload`, and so ends with the request."""

    def __init__(self, request: Any, rank: Rank, store: LinkedStore) -> None:
        self.store, self._weights = store, rank.weights
        self._context = key_context(request, rank.adapters.key_of(request))
        self._keys: RequestKeys | None = None
        self._is_connecting: Callable[[], bool] = store.stores.try_first_connection()
        self.lookup: StoreLookup | None = None
        self._looked_up: tuple[str, int] = ("", 0)
        self.wanted = range(0)
        """The tokens that SGLang's own cache lacked at the last match. Equal on all ranks."""
        self.has_waited = False
        """Whether all ranks have agreed that their lookups have ended."""
        self.tree_key: Any = None
        """SGLang's key at that match."""
        self.stored_tokens = 0
        """The length of the prefix that has been put, or found in the store."""
        self.shared_tokens = 0
        """Where the prompt diverges from a stored one. Later prompts may diverge there too."""

    @property
    def model(self) -> str:
        return self._weights.name

    def keys_up_to(self, request: Any, tokens: int) -> list[bytes]:
        """The keys of as many whole pages as are known. Empty while the store may not be used."""
        if self._context is None or not (self.store.page_tokens and self._weights.settled):
            return []
        lookahead = int(self.store.pools.has_draft)  # A draft's row reads the next token.
        if self._keys is None or self._keys.context.model != self.model:
            context = replace(self._context, model=self.model)
            self._keys = RequestKeys(context, self.store.page_tokens, lookahead)
            self.stored_tokens = 0
        try:  # Keys are kept, and SGLang may yet replace a token that has no row.
            return self._keys.up_to(tokens, lambda: tokens_of(request)[: tokens + lookahead])
        except InvalidArgument:  # A placeholder for media does not fit a token id.
            self._context = None
            return []

    def has_stored_all(self, tokens: int) -> bool:
        """Whether a prefix of this length has nothing more for the store, as after a full hit."""
        is_current = self._keys is not None and self._keys.context.model == self.model
        only_rows = self.store.pools.sections == ["rows"]
        return is_current and only_rows and tokens < self.stored_tokens + self.store.page_tokens

    def poll_lookup(self, request: Any) -> bool:
        """Starts or polls the lookup of the `wanted` tokens. Returns whether it has ended."""
        if self._is_connecting():
            return False
        keys = self.keys_up_to(request, self.wanted.stop)
        question = (self.model, len(keys))
        if self.lookup is not None and (
            question != self._looked_up or self.lookup.lease_may_expire()
        ):
            self.release()
        if len(keys) * self.store.page_tokens <= self.wanted.start:
            return True
        if self.lookup is None:
            store, self._looked_up = self.store, question
            specs, timeout = {store.host: store.specs(self.model)}, store.options.lookup_timeout
            self.lookup = StoreLookup(store.stores, specs, keys, timeout, store.metrics)
        if not self.lookup.poll():
            return False
        self.shared_tokens = self.lookup.shared_tokens
        return True

    def release(self) -> None:
        if self.lookup is not None:
            self.lookup.release()
            self.lookup = None
