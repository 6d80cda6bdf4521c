"""Tracks the identity under which each request may load and share a cache.

The identity changes whenever the weights or an adapter's files change.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from vllm.config import VllmConfig
from vllm.lora.utils import get_adapter_absolute_path
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.request import Request

from .._engine import logger
from .._engine.adapters import UNKNOWN_DIGEST, Adapter, AdapterTable, adapter_name
from .._engine.identity import ModelIdentity, WeightUpdates
from .._engine.keys import KeyContext
from .._engine.orders import RankInfo
from ._block_pools import BlockPools
from ._configuration import adapter_settings_digest
from ._optional import not_none

# A cached adapter digest takes far less than this. Hashing new files is polled in later steps.
_INLINE_WAIT_SECONDS = 0.002
_SPARE_HASHES = 1 << 16

AdapterScope = tuple[str, str] | None
"""An adapter as vLLM's prefix cache knows it, by name and path; None means every request."""


def _scope(request: Request) -> AdapterScope:
    adapter = request.lora_request
    return None if adapter is None else (adapter.lora_name, adapter.lora_path)


@dataclass
class RequestIdentity:
    """What one request's cache is keyed by, and whether it may be loaded or shared."""

    request: Request
    context: KeyContext
    adapter: Adapter | None = None
    adapter_files: Future[str] | None = None
    readable: bool = False
    """Whether `context` identifies what this engine would compute, so that loads are safe."""
    shareable: bool = False
    """Whether the request's blocks really match `context`, so that they may be put or offered."""


class IdentityTracker:
    """Assigns identities to requests, and keeps stale blocks from leaving the engine.

    vLLM's prefix and encoder caches survive new weights and adapters unless they are reset. Reusing
    such stale entries is the operator's choice, but a request that does so is never put or offered.
    """

    def __init__(self, config: VllmConfig, pools: BlockPools, ranks: Sequence[RankInfo]) -> None:
        self.model_identity = ModelIdentity([rank.origin for rank in ranks])
        self.model = self.model_identity.at_start
        self.adapters = AdapterTable(get_adapter_absolute_path)
        self._pools, self._adapter_settings = pools, adapter_settings_digest(config)
        self._contents = self.model
        self._requests: dict[str, RequestIdentity] = {}
        self._stale_hashes: dict[AdapterScope, set[bytes]] = {}
        self._last_adapter: dict[AdapterScope, str] = {}
        self._stale_media: set[str] = set()
        self.encoded_media: Callable[[], Iterable[str]] = tuple
        """Returns the ids of the images in vLLM's encoder cache."""
        lora = config.lora_config
        self._adapters_encode_media = lora is not None and lora.enable_tower_connector_lora

    def __getitem__(self, request_id: str) -> RequestIdentity:
        return self._requests[request_id]

    def add_request(self, request: Request, context: KeyContext) -> None:
        self._requests[request.request_id] = RequestIdentity(request, context)

    def finish_request(self, request_id: str) -> None:
        identity = self._requests.pop(request_id, None)
        if identity is not None and not identity.shareable and identity.request.num_computed_tokens:
            self._mark_blocks_stale(identity.request)

    def update(self, updates: Sequence[WeightUpdates], version: str | None) -> None:
        contents, model = (
            self.model_identity.after(updates, None),
            self.model_identity.after(updates, version),
        )
        if contents != self._contents:
            self._contents = contents
            self._stale_media.update(self.encoded_media())
            self._mark_stale(None)
        if model != self.model:
            self.model = model
            logger.info("kvferry's model identity is now %s", model)

    def prepare_request(self, request: Request) -> bool:
        """Identifies a request that holds no blocks. False until its adapter has been hashed."""
        identity, adapter = self._requests[request.request_id], ""
        identity.readable = True
        if request.lora_request is not None:
            if not self._identify_adapter(identity):
                identity.readable = identity.shareable = False
                return False
            identity.readable = identity.adapter is not None
            adapter = adapter_name(
                identity.adapter.digest if identity.adapter else None, self._adapter_settings
            )
        if (identity.context.model, identity.context.adapter) != (self.model, adapter):
            identity.context = replace(identity.context, model=self.model, adapter=adapter)
        stale = [self._stale_hashes.get(scope) for scope in (None, _scope(request))]
        fresh = all(not hashes or hashes.isdisjoint(request.block_hashes) for hashes in stale)
        fresh &= self._stale_media.isdisjoint(item.identifier for item in request.mm_features)
        identity.shareable = identity.readable and fresh
        return True

    def on_started(self, request_id: str) -> None:
        """Forgets the adapter's digest, so that its files are checked again after a preemption."""
        self._requests[request_id].adapter_files = None

    def on_scheduled(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if not (identity := self._requests[request_id]).shareable:
                self._mark_blocks_stale(identity.request)
        if len(self._stale_hashes.get(None, ())) > len(self._pools.blocks) + _SPARE_HASHES:
            self._mark_stale(None)  # Rebuild the set, since vLLM has evicted most of its blocks.

    def mark_unshareable(self, request_id: str) -> None:
        """Records that the request's blocks came from a source that kvferry has not checked."""
        if (identity := self._requests.get(request_id)) is not None:
            identity.shareable = False
            self._mark_blocks_stale(identity.request)

    def encoder_cache_was_reset(self) -> None:
        self._stale_media.clear()

    def prefix_cache_was_reset(self) -> None:
        self._stale_hashes.clear()
        self._last_adapter.clear()

    def _identify_adapter(self, identity: RequestIdentity) -> bool:
        lora, scope = not_none(identity.request.lora_request), _scope(identity.request)
        if identity.adapter_files is None:
            identity.adapter_files = self.adapters.read(lora.lora_int_id, lora.lora_path)
            wait([identity.adapter_files], _INLINE_WAIT_SECONDS)
        if not identity.adapter_files.done():
            return False
        identity.adapter = self.adapters.name(lora.lora_int_id, identity.adapter_files.result())
        digest = UNKNOWN_DIGEST if identity.adapter is None else identity.adapter.digest
        if self._last_adapter.setdefault(scope, digest) != digest:
            self._last_adapter[scope] = digest
            self._mark_stale(scope)
            if self._adapters_encode_media:
                self._stale_media.update(self.encoded_media())
        return True

    def _mark_stale(self, scope: AdapterScope) -> None:
        """Marks all cached blocks and all current requests as stale for requests in `scope`."""
        hashes = (block.block_hash for block in self._pools.blocks)
        self._stale_hashes[scope] = {get_block_hash(each) for each in hashes if each is not None}
        for identity in self._requests.values():
            if scope in (None, _scope(identity.request)):
                identity.shareable = False
                if identity.request.num_computed_tokens:
                    self._mark_blocks_stale(identity.request)

    def _mark_blocks_stale(self, request: Request) -> None:
        """Marks the request's blocks as stale. Every hit on them includes the first block."""
        self._stale_hashes.setdefault(None, set()).update(request.block_hashes[:1])
