"""What offload and transfer share in one scheduler's process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel

from .._engine import logger
from .._engine.planes import head_counts_in
from ._adapters import Adapters
from ._hooks import wrap
from ._metrics import Metrics
from ._options import options_of, transfers
from ._pools import ModelPool, Pools
from ._requests import Provenance
from ._rows import HeadLayout
from ._staleness import Staleness
from ._updates import follow_updates
from ._weights import Weights

_STATE_GROUP_FIELDS = ("mamba_n_groups", "n_groups")


class Rank:
    _current: ClassVar[Rank | None] = None

    def __init__(self, scheduler: Any, load_models: Callable[[], None]) -> None:
        parallel = get_parallel()
        self.scheduler, self.options = scheduler, options_of(scheduler.server_args)
        self.group: int = parallel.dp_rank if parallel.dp_size > 1 else parallel.attn_dp_rank
        """Which of the engine's data-parallel groups this is. A request's ranks are all in one."""
        self.index: int = parallel.pp_rank * parallel.attn_tp_size + parallel.attn_tp_rank
        self.group_size: int = parallel.pp_size * parallel.attn_tp_size
        self.metrics = Metrics(self.group)
        self.staleness = Staleness()
        self.adapters = Adapters(scheduler.server_args, on_replaced=self.staleness.note_update)
        wrap(LoRAManager, "_load_lora_adapter(self, lora_ref)", self._load_adapter)
        wrap(LoRAManager, "load_lora_weights_from_tensors(self, lora_ref)", self._load_tensors)
        self.weights = Weights(scheduler, load_models, self.options.model)
        self.device = torch.device(scheduler.device)
        follow_updates(scheduler, self.weights, self.staleness)
        if self.index == 0:
            logger.info("kvferry has model identity %s", self.weights.name)

    @classmethod
    def current(cls) -> Rank:
        assert cls._current is not None
        return cls._current

    def describe_pools(self) -> Pools:
        """Call it once SGLang has built its prefix tree, which settles the window."""
        target, draft = self.scheduler.tp_worker.model_runner, self.scheduler.draft_worker
        storage = kv_storage_of(target.req_to_token_pool, target.token_to_kv_pool_allocator)
        window = max(storage.retained_window_lengths().values(), default=0)
        # These are the drafts with rows of their own. Several may share a pool.
        drafts = () if draft is None else draft._draft_model_runners()
        by_pool = {id(runner.token_to_kv_pool): runner for runner in drafts}
        return Pools(_model_pool(target), [*map(_model_pool, by_pool.values())], window)

    def begin_request(self, request: Any) -> None:
        """Call it while the request holds no rows."""
        epoch = self.staleness.epoch
        if request.session is not None:  # It may keep the rows of its first turn.
            epoch = vars(request.session).setdefault("kvferry_epoch", epoch)
        request.kvferry_provenance = Provenance(epoch, not self.weights.settled)

    def is_stale(self, request: Any) -> bool:
        """Whether other weights than the present ones may have computed the request's own rows."""
        found = getattr(request, "kvferry_provenance", None)
        return found is None or found.is_stale or found.epoch != self.staleness.epoch

    def _load_adapter(self, load: Callable[..., Any], manager: Any, lora_ref: Any) -> Any:
        return self.adapters.load_files(partial(load, manager, lora_ref), lora_ref)

    def _load_tensors(
        self, load: Callable[..., None], manager: Any, lora_ref: Any, tensors: Any
    ) -> None:
        self.adapters.record_tensors(lora_ref, manager.configs[lora_ref.lora_id], tensors)
        load(manager, lora_ref, tensors)


def _model_pool(runner: Any) -> ModelPool:
    model, parallel = runner.model_config, get_parallel()
    fields = vars(model.hf_text_config)
    counts = frozenset({model.get_total_num_kv_heads(), *head_counts_in(fields)})
    groups = next((fields[name] for name in _STATE_GROUP_FIELDS if name in fields), None)
    heads = HeadLayout(parallel.attn_tp_rank, parallel.attn_tp_size, counts, groups)
    return ModelPool(runner.token_to_kv_pool, heads)


def _init_model_worker(init: Callable[[Any], None], scheduler: Any) -> None:
    arguments = scheduler.server_args
    if transfers(arguments) or arguments.unified_cache_external_linker_backend == "kvferry":
        Rank._current = Rank(scheduler, partial(init, scheduler))
    else:
        init(scheduler)


def install_hooks() -> None:
    wrap(Scheduler, "init_model_worker(self)", _init_model_worker)
