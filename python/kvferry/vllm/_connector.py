"""vLLM's interface. One class serves two roles, and passes each call to the object of its role."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._caches import describe
from ._counters import Counters, Metrics
from ._groups import Groups, require_supported
from ._identity import model_identity
from ._messages import Orders, Rank, Report
from ._options import read_options
from ._scheduler import Scheduler
from ._worker import Worker

logger = init_logger("vllm.kvferry")


class KVFerryConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill/decode transfer, and offload to a store. Name it in `--kv-transfer-config`."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = read_options(self._kv_transfer_config.kv_connector_extra_config)
        require_supported(vllm_config, kv_cache_config)
        fails = self._kv_transfer_config.kv_load_failure_policy == "fail"
        if fails and role == KVConnectorRole.SCHEDULER:
            logger.warning(
                'A load that fails will fail its request; with "kv_load_failure_policy": '
                '"recompute" it is computed here instead'
            )

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        # Peers map the cache once, so vLLM must not grow it in place.
        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counters:
        counters = Counters()
        counters.data.update(data or {})
        return counters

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
        if hasattr(self, "_scheduler") and self._scheduler.offload is not None:
            self._scheduler.offload.close()

    # In a worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config = self._vllm_config
        model = model_identity(config, self._options.model)
        caches = describe(config, self._kv_cache_config, kv_caches, model)
        self._worker = Worker(self._options, caches, config.parallel_config.world_size)

    def get_handshake_metadata(self) -> Rank:
        return self._worker.introduce()

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """All layers are saved after the step, so that a CUDA graph may hold all of it."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.collect(finished_req_ids)

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    def get_kv_connector_stats(self) -> Counters | None:
        return self._worker.take_counters() if self.role == KVConnectorRole.WORKER else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Rank]) -> None:
        if not hasattr(self, "_scheduler"):  # vLLM repeats it when a paused engine wakes.
            ranks = [metadata[place] for place in sorted(metadata)]
            groups = Groups(self._kv_cache_config, self._kv_cache_manager, ranks)
            self._scheduler = Scheduler(self._vllm_config, self._options, groups, ranks)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM leaves these groups' new blocks unzeroed. A load follows the zeroing on its stream,
        # and may fill part of a block, so it names only those that vLLM would otherwise replay.
        if self._scheduler.source(request) != CacheHitSource.P2P:
            return ()
        groups = self._kv_cache_config.kv_cache_groups
        return tuple(number for number, group in enumerate(groups) if group.prefix_replay_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        return {self._scheduler.source(request): num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._scheduler.load(request.request_id, blocks.get_block_ids(), num_external_tokens)
        else:
            self._scheduler.pass_over(request.request_id)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.order(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.hear(connector_output)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    def has_pending_push_work(self) -> bool:
        offload = self._scheduler.offload
        return offload is not None and offload.needs_steps()

    def has_pending_block_frees(self) -> bool:
        offload = self._scheduler.offload
        return offload is not None and offload.will_free_blocks()

    def reset_cache(self) -> bool:
        if self._scheduler.offload is not None:
            self._scheduler.offload.forget()
        return True


# MultiConnector finds the class of a child's stats by name alone.
with suppress(ValueError):  # The user has registered it already.
    KVConnectorFactory.register_connector("KVFerryConnector", __package__, "KVFerryConnector")
