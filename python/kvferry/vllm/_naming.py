"""Under which name each request may read and share a cache, as weights and adapters change."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.request import Request

from .._engine import logger
from .._engine.adapters import UNNAMED, Adapter, AdapterTable
from .._engine.identity import ModelIdentity, Updates, digest_of
from .._engine.keys import Context
from .._engine.orders import Rank
from ._configuration import adapter_settings_digest
from ._optional import present

# Far more than an adapter's known files take. New ones are picked up in a later step.
_PATIENCE_SECONDS = 0.002
_SPARE_HASHES = 1 << 16

Scope = tuple[str, str] | None
"""An adapter as vLLM's prefix cache knows it, by name and path; or None for every request."""


def _scope(request: Request) -> Scope:
    adapter = request.lora_request
    return None if adapter is None else (adapter.lora_name, adapter.lora_path)


@dataclass
class Named:
    request: Request
    context: Context
    adapter: Adapter | None = None
    adapter_files: Future[str] | None = None
    readable: bool = False
    """Whether the context names what this engine would compute, so that it may be loaded."""
    shareable: bool = False
    """Whether the request's blocks hold just that, so that they may be put or offered."""


class Naming:
    """vLLM's prefix and encoder caches outlive new weights and adapters unless they are reset.

    What a request takes from such stale blocks is the operator's choice, and stays in this engine.
    """

    def __init__(self, config: VllmConfig, pool: Any, ranks: Sequence[Rank]) -> None:
        self.identity = ModelIdentity([rank.origin for rank in ranks])
        self.model = self.identity.at_start
        self.adapters = AdapterTable(get_adapter_absolute_path)
        self._pool, self._adapter_settings = pool, adapter_settings_digest(config)
        self._contents = self.model
        self._requests: dict[str, Named] = {}
        self._stale_hashes: dict[Scope, set[bytes]] = {}
        self._last_adapter: dict[Scope, str] = {}
        self._stale_media: set[str] = set()
        self.encoded_media: Callable[[], Iterable[str]] = tuple
        """Gives the ids of the images that vLLM's encoder cache holds."""
        lora = config.lora_config
        self._adapters_encode_media = lora is not None and lora.enable_tower_connector_lora

    def __getitem__(self, name: str) -> Named:
        return self._requests[name]

    def admit(self, request: Request, context: Context) -> None:
        self._requests[request.request_id] = Named(request, context)

    def finish(self, name: str) -> None:
        named = self._requests.pop(name, None)
        if named is not None and not named.shareable and named.request.num_computed_tokens:
            self._note_mixed(named.request)

    def update(self, updates: Sequence[Updates], version: str | None) -> None:
        contents, model = self.identity.after(updates, None), self.identity.after(updates, version)
        if contents != self._contents:
            self._contents = contents
            self._stale_media.update(self.encoded_media())
            self._mark_stale(None)
        if model != self.model:
            self.model = model
            logger.info("kvferry's model identity is now %s", model)

    def begin(self, request: Request) -> bool:
        """Names a request that holds no blocks. False until its adapter's files have been read."""
        named, adapter = self._requests[request.request_id], ""
        named.readable = True
        if request.lora_request is not None:
            if not self._name_adapter(named):
                named.readable = named.shareable = False
                return False
            named.readable = named.adapter is not None
            adapter = digest_of([named.adapter and named.adapter.digest, self._adapter_settings])
        if (named.context.model, named.context.adapter) != (self.model, adapter):
            named.context = replace(named.context, model=self.model, adapter=adapter)
        stale = [self._stale_hashes.get(scope) for scope in (None, _scope(request))]
        fresh = all(not hashes or hashes.isdisjoint(request.block_hashes) for hashes in stale)
        fresh &= self._stale_media.isdisjoint(item.identifier for item in request.mm_features)
        named.shareable = named.readable and fresh
        return True

    def started(self, name: str) -> None:
        """The adapter's files are read again if the request is preempted."""
        self._requests[name].adapter_files = None

    def scheduled(self, names: Iterable[str]) -> None:
        for name in names:
            if not (named := self._requests[name]).shareable:
                self._note_mixed(named.request)
        if len(self._stale_hashes.get(None, ())) > len(self._pool.blocks) + _SPARE_HASHES:
            self._mark_stale(None)  # Most of them have been evicted.

    def distrust(self, name: str) -> None:
        """The request's blocks were filled by something that kvferry has not checked."""
        if (named := self._requests.get(name)) is not None:
            named.shareable = False
            self._note_mixed(named.request)

    def encoder_cache_was_reset(self) -> None:
        self._stale_media.clear()

    def prefix_cache_was_reset(self) -> None:
        self._stale_hashes.clear()
        self._last_adapter.clear()

    def _name_adapter(self, named: Named) -> bool:
        lora, scope = present(named.request.lora_request), _scope(named.request)
        if named.adapter_files is None:
            named.adapter_files = self.adapters.read(lora.lora_int_id, lora.lora_path)
            wait([named.adapter_files], _PATIENCE_SECONDS)
        if not named.adapter_files.done():
            return False
        named.adapter = self.adapters.name(lora.lora_int_id, named.adapter_files.result())
        digest = UNNAMED if named.adapter is None else named.adapter.digest
        if self._last_adapter.setdefault(scope, digest) != digest:
            self._last_adapter[scope] = digest
            self._mark_stale(scope)
            if self._adapters_encode_media:
                self._stale_media.update(self.encoded_media())
        return True

    def _mark_stale(self, scope: Scope) -> None:
        """All that vLLM's cache has now is stale for these requests, as are those that run."""
        hashes = (block.block_hash for block in self._pool.blocks)
        self._stale_hashes[scope] = {get_block_hash(each) for each in hashes if each is not None}
        for named in self._requests.values():
            if scope in (None, _scope(named.request)):
                named.shareable = False
                if named.request.num_computed_tokens:
                    self._note_mixed(named.request)

    def _note_mixed(self, request: Request) -> None:
        """vLLM caches this request's blocks too, and every hit on them starts with the first."""
        self._stale_hashes.setdefault(None, set()).update(request.block_hashes[:1])
