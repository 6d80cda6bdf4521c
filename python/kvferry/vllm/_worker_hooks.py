"""Records what one vLLM worker loads: its weights, their updates, and adapters.

vLLM tells a connector none of that, so this module wraps the worker's own methods.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.model_loader.weight_checksum import _weights

from .._engine.adapters import UNKNOWN_DIGEST, Adapter, adapter_files
from .._engine.checkpoints import CheckpointRecorder, identify_weights
from .._engine.identity import ModelOrigin, WeightUpdates, digest_of, unique_digest
from .._engine.weight_log import DRAFT, WeightLog
from .._engine.wrapping import wrap_method
from ._checkpoints import checkpoint_recorder, load_formats
from ._configuration import cache_scales, configuration_digest
from ._transfer_config import apply_failure_policy, connector_options

# The weight transfer engines that hand whole tensors to the model's `load_weights`.
_WHOLE_TENSOR_ENGINES = (
    "NCCLWeightTransferEngine",
    "IPCWeightTransferEngine",
    "InprocWeightTransferEngine",
)


class WorkerHooks:
    current: ClassVar[WorkerHooks | None] = None
    """This process's instance. A vLLM process has at most one worker with a connector."""

    def __init__(self, config: VllmConfig) -> None:
        """Without `install` no load is seen, so only the `model` option identifies the weights."""
        self._config, self._configuration = config, configuration_digest(config)
        self._unique_name = unique_digest()
        self._worker: Any = None
        self._first: CheckpointRecorder | None = None
        self._reloading: CheckpointRecorder | None = None
        self._log: WeightLog | None = None
        self._adapters: dict[int, str] = {}
        self._new_adapters: dict[int, str] = {}

    @classmethod
    def install(cls, worker: Any) -> None:
        """Call it before the worker loads its model."""
        apply_failure_policy(worker.vllm_config.kv_transfer_config)
        hooks = cls.current = cls(worker.vllm_config)
        hooks._worker = worker
        wrap_method(worker, "load_model", hooks._load_model)

    def origin(self, given_name: str | None) -> ModelOrigin:
        """Waits for the files' digests. Call it after the warm-up, which may repack weights."""
        if self._worker is not None and self._log is None:
            self._follow_updates()
        are_dummies = [load.load_format == "dummy" for load in load_formats(self._config)]
        weights, problem = identify_weights(self._first, given_name, are_dummies)
        family = self._config.model_config.hf_config.model_type or "model"
        return ModelOrigin(
            family, self._configuration, weights, cache_scales(self._config), problem
        )

    @property
    def weights_loaded(self) -> bool:
        """Whether any weights were loaded since the scheduler last inspected them."""
        return self._log is not None and self._log.loaded

    def is_current(self, adapter: Adapter | None) -> bool:
        same_adapter = adapter is None or self._adapters.get(adapter.number) == adapter.digest
        return same_adapter and not self.weights_loaded

    def take_new_adapters(self) -> dict[int, str]:
        adapters, self._new_adapters = self._new_adapters, {}
        return adapters

    @classmethod
    def inspect_current(cls, update_called: bool, other_called: bool) -> WeightUpdates:
        """Returns this rank's weight updates.

        The flags say which calls the engine core has made since the last inspection: vLLM's own
        weight updates, and any others.
        """
        hooks = cls.current
        if hooks is None or hooks._log is None or hooks._worker.has_incomplete_weight_update():
            return WeightUpdates(resident=unique_digest())
        engine, parallel = hooks._worker.weight_transfer_engine, hooks._config.parallel_config
        sees_all = engine is None or (
            type(engine).__name__ in _WHOLE_TENSOR_ENGINES and not getattr(engine, "_plan", None)
        )
        if parallel.enable_eplb and (other_called or (update_called and not sees_all)):
            hooks._log.record_unknown()  # The fingerprint leaves the experts out.
        updates = hooks._log.inspect(only_loads=update_called and not other_called and sees_all)
        if (
            updates.resident
            and parallel.data_parallel_size > 1
            and hooks._config.model_config.is_moe
        ):
            # Other engines hold some of the experts, and their updates are not visible here.
            return replace(updates, resident=digest_of([updates.resident, hooks._unique_name]))
        return updates

    def _load_model(self, load: Callable[..., None], **kwargs: Any) -> None:
        options = connector_options(self._config.kv_transfer_config)
        self._first = checkpoint_recorder(
            self._config, any(o.get("model") is None for o in options)
        )
        with self._first.recording():
            load(**kwargs)

    def _follow_updates(self) -> None:
        worker = self._worker
        first_files = self._first.files if self._first else []
        self._log = WeightLog(self._parameters, torch.device(worker.device), first_files)
        wrap_method(worker, "reload_weights", self._reload_weights)
        for prefix, model in self._models():
            if hasattr(model, "load_weights"):
                wrap_method(model, "load_weights", self._weight_recorder(prefix))
        if (manager := getattr(worker.model_runner, "lora_manager", None)) is not None:
            wrap_method(manager, "_load_adapter", self._load_adapter)

    def _models(self) -> list[tuple[str, Any]]:
        target, draft = self._worker.get_model(), self._worker.get_draft_model()
        return [("", target)] if draft is None else [("", target), (DRAFT, draft)]

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        # Load balancing moves experts between ranks, which changes no result.
        experts_move = self._config.parallel_config.enable_eplb
        for prefix, model in self._models():
            for name, tensor in _weights(model):
                if not (experts_move and ".experts." in name):
                    yield prefix + name, tensor

    def _weight_recorder(self, prefix: str) -> Callable[..., Any]:
        def load_weights(load: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
            assert self._log is not None
            if self._reloading is None:
                weights = self._log.record_tensors(prefix, weights)
            return load(weights, *args, **kwargs)

        return load_weights

    def _reload_weights(
        self, reload: Callable[..., None], weights_iterator: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        assert self._log is not None
        if weights_iterator is not None:
            return reload(weights_iterator, *args, **kwargs)
        read = self._reloading = checkpoint_recorder(self._config, hashed=True)
        complete = False
        try:
            with read.recording():
                reload(None, *args, **kwargs)
            complete = read.is_complete
        finally:
            self._reloading = None
            if complete:
                self._log.record_files(read.files)
            else:
                self._log.record_unknown()

    def _load_adapter(self, load: Callable[[LoRARequest], Any], request: LoRARequest) -> Any:
        files, digest = None, UNKNOWN_DIGEST
        with suppress(OSError):  # The load then fails too, and reports the cause.
            if type(request) is LoRARequest:  # A subclass may bring tensors in place of files.
                files = adapter_files(get_adapter_absolute_path(request.lora_path))
        adapter = load(request)
        with suppress(OSError):
            digest = UNKNOWN_DIGEST if files is None else digest_of(files.digests())
        self._adapters[request.lora_int_id] = self._new_adapters[request.lora_int_id] = digest
        return adapter
