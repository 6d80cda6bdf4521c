"""Implements vLLM's connector interface.

vLLM uses one class for both the scheduler and the workers. Each call is forwarded to
`ConnectorScheduler` or `ConnectorWorker`.
"""

from __future__ import annotations

import logging
import socket
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_checksum.checksum import kv_checksum_enabled
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._engine import logger
from .._engine.options import read_options
from .._engine.orders import RankInfo, StepOrders, WorkerReport
from .._engine.worker import ConnectorWorker
from ._caches import describe
from ._engine_core_hooks import attach_to_cores
from ._groups import CacheGroups, require_supported
from ._hisparse import has_host_pool
from ._layer_hooks import LayerHooks
from ._metrics import Metrics, Samples
from ._optional import not_none
from ._prefill import require_text_only
from ._scheduler import ConnectorScheduler
from ._transfer_config import apply_failure_policy
from ._worker_hooks import WorkerHooks

logger.parent = logging.getLogger("vllm.kvferry")  # Sends the lines to vLLM's log.
# A type checker cannot see virtual subclasses, hence the casts below.
KVConnectorHandshakeMetadata.register(RankInfo)
KVConnectorMetadata.register(StepOrders)
KVConnectorWorkerMetadata.register(WorkerReport)


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill/decode transfer, and offload to a store. Name it in `--kv-transfer-config`."""

    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker
    _hooks: WorkerHooks
    _layer_hooks: LayerHooks
    _has_host_pool: bool
    _rank_info: RankInfo | None = None
    _attached = False

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = self._kv_transfer_config
        self._options = read_options(
            transfer.kv_connector_extra_config, only_prefills=not transfer.is_kv_consumer
        )
        require_supported(vllm_config, kv_cache_config)
        if self._options.offer_early:
            require_text_only(vllm_config)
        if role == KVConnectorRole.SCHEDULER:
            attach_to_cores()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # vLLM calls this while resolving its configuration and before copying it to any engine, so
        # the failure policy can still be changed here.
        apply_failure_policy(kv_transfer_config)
        # Peers map the cache once, so vLLM must not grow it in place.
        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Samples:
        return Samples(deepcopy(data or {}))

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()
        if hasattr(self, "_scheduler"):
            self._scheduler.close()

    def get_kv_connector_stats(self) -> Samples | None:
        in_worker = self.role == KVConnectorRole.WORKER
        data = self._worker.metrics.take() if in_worker else self._scheduler.take_samples()
        return Samples(data) if data else None

    # In a worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, parallel = self._vllm_config, self._vllm_config.parallel_config
        self._hooks = WorkerHooks.current or WorkerHooks(config)
        self._worker = ConnectorWorker(
            self._options,
            partial(describe, config, self._kv_cache_config, dict(kv_caches)),
            self._hooks.is_current,
            rank=parallel.rank % parallel.world_size,
            ranks=parallel.world_size,
        )
        self._layer_hooks = LayerHooks(config, self._kv_cache_config, self._worker)
        self._has_host_pool = has_host_pool(self._kv_cache_config)
        if not self._has_host_pool:
            self._allow_overlap(next(iter(kv_caches.values())).device)
        elif any(tensor.is_cuda for tensor in kv_caches.values()):
            self._worker.current_stream = torch.cuda.current_stream

    def _allow_overlap(self, device: torch.device) -> None:
        # Other connectors, and vLLM's checksums, use blocks without the waits of `LayerHooks`.
        beside_others = has_kv_transfer_group() and get_kv_transfer_group() is not self
        if beside_others or kv_checksum_enabled(self._vllm_config):
            return
        on_gpu = device.type == "cuda"
        self._worker.admits_early = on_gpu or self._layer_hooks.has_plain_layers
        # vLLM then gives a load only blocks that no step in flight uses.
        if on_gpu and self.has_unordered_loads and not self._kv_cache_config.needs_kv_cache_zeroing:
            self._worker.restore_stream = torch.cuda.Stream(device)

    def unregister_kv_caches(self) -> None:
        self._worker.release_caches()

    def kvferry_drain(self, abandoned_before: int) -> None:
        """Called by name from `_engine_core_hooks.py`."""
        self._worker.drain(abandoned_before)

    def get_handshake_metadata(self) -> KVConnectorHandshakeMetadata:
        if self._rank_info is None:  # vLLM asks again when an engine wakes.
            worker, origin = self._worker, self._hooks.origin(self._options.model)
            self._rank_info = RankInfo(
                socket.gethostname(), worker.address, worker.specs, origin, worker.admits_early
            )
        current = replace(self._rank_info, address=self._worker.address)
        return cast(KVConnectorHandshakeMetadata, current)

    @property
    def _orders(self) -> StepOrders:
        return cast(StepOrders, self._get_connector_metadata())

    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        self._layer_hooks.before_step(cast(StepOrders, kv_connector_metadata))

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(self._orders)
        if not self._has_host_pool:
            self._worker.start_restores(self._orders)
        self._layer_hooks.before_forward(self._orders)

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._layer_hooks.before_attention(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        self._layer_hooks.after_attention(layer_name, self._orders)

    def finish_forward(self) -> None:
        self._layer_hooks.after_forward()

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        if not self._has_host_pool:
            self._worker.start_receives(self._orders)

    def wait_for_save(self) -> None:
        if self._has_host_pool:  # Only now has HiSparse surely started the step; see _hisparse.py.
            self._worker.start_restores(self._orders)
            self._worker.start_receives(self._orders)
        self._worker.start_saves(self._orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loads = self._worker.collect(finished_req_ids)
        return KVConnectorTransferResults(finished_recving=loads.ended, failed_recving=loads.failed)

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        report = self._worker.take_report()
        report.weights_loaded = self._hooks.weights_loaded
        report.adapters = self._hooks.take_new_adapters()
        return cast(KVConnectorWorkerMetadata, report) if report else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        ranks = [cast(RankInfo, metadata[place]) for place in sorted(metadata)]
        if hasattr(self, "_scheduler"):  # vLLM calls this again when an engine wakes.
            self._scheduler.set_addresses(ranks)
        else:
            groups = CacheGroups(self._kv_cache_config, not_none(self._kv_cache_manager), ranks)
            self._scheduler = ConnectorScheduler(self._vllm_config, self._options, groups, ranks)

    def kvferry_attach(self, core: Any) -> None:
        """Called by name from `_engine_core_hooks.py`."""
        if not self._attached:
            self._attached = True
            self._scheduler.attach(core)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM does not zero new blocks of the returned groups. kvferry's loads are ordered after
        # the zeroing and may fill only part of a block, so return only the groups that vLLM would
        # otherwise recompute.
        if not self._scheduler.takes_offer(request.request_id):
            return ()
        groups = self._kv_cache_config.kv_cache_groups
        return tuple(number for number, group in enumerate(groups) if group.prefix_replay_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        return self._scheduler.hit_sources(request.request_id, num_external_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._scheduler.load(request, blocks.get_block_ids(), num_external_tokens)
        else:
            self._scheduler.skip_load(request.request_id)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        return cast(KVConnectorMetadata, self._scheduler.build_orders(scheduler_output))

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.handle_output(connector_output)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        # vLLM need not keep the blocks: an offer holds its own.
        return False, self._scheduler.finish_request(request, block_ids)

    def take_events(self) -> list[KVCacheEvent]:
        return self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def has_pending_block_frees(self) -> bool:
        # vLLM calls this only when it is about to preempt a request.
        return self._scheduler.try_to_free_blocks()

    def reset_cache(self) -> bool:
        self._scheduler.purge_store()
        return True
