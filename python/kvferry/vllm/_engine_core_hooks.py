"""Intercepts the calls that an operator or a trainer makes to vLLM's engine core.

vLLM does not tell a connector about new weights, nor about a cache reset that the connector's
blocks would prevent. So this module wraps the core's own methods.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce, wraps
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request

from .._engine import logger
from .._engine.identity import WeightUpdates
from .._engine.orders import merge_adapters
from .._engine.wrapping import wrap_method
from ._identity_tracker import IdentityTracker
from ._transfer_config import apply_failure_policy
from ._worker_hooks import WorkerHooks

_READ_ONLY_CALLS = ("has_incomplete_weight_update", "compute_weight_checksums", "flush_aux_output")
# These calls write weights only in ways that `WorkerHooks` records.
_UPDATE_CALLS = (
    "reload_weights",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
)
_NO_VERSION = "default"


def _call_connectors(connector: Any, method: str, *args: Any) -> None:
    for each in getattr(connector, "sub_connectors", [connector]):
        if hasattr(each, method):
            getattr(each, method)(*args)


@cache
def attach_to_cores() -> None:
    """Patches `EngineCore` so that each new core calls `kvferry_attach` on its connectors."""
    from vllm.v1.engine.core import EngineCore

    core_class: Any = EngineCore
    set_handshake_metadata = core_class._set_kv_connector_handshake_metadata

    @wraps(set_handshake_metadata)
    def set_metadata_and_attach(core: Any) -> None:
        set_handshake_metadata(core)
        _call_connectors(core.scheduler.get_kv_connector(), "kvferry_attach", core)

    core_class._set_kv_connector_handshake_metadata = set_metadata_and_attach


def _drain(_worker: Any, abandoned_before: int) -> None:
    _call_connectors(get_kv_transfer_group(), "kvferry_drain", abandoned_before)


def _new_adapters(_worker: Any) -> dict[int, str]:
    return {} if WorkerHooks.current is None else WorkerHooks.current.take_new_adapters()


def _inspect(_worker: Any, update_called: bool, other_called: bool) -> WeightUpdates:
    return WorkerHooks.inspect_current(update_called, other_called)


class EngineCoreHooks:
    """Notes possible weight updates, and frees the connector's blocks before a cache reset."""

    def __init__(
        self,
        core: Any,
        identities: IdentityTracker,
        free_blocks: Callable[[], None],
        after_reset: Callable[[], None],
    ) -> None:
        """`free_blocks` releases all the blocks that the connector holds."""
        self._core, self._identities, self._free_blocks = core, identities, free_blocks
        self._after_reset = after_reset
        self._may_be_updated = self._update_called = self._other_called = False
        transfer = core.vllm_config.kv_transfer_config
        apply_failure_policy(transfer)
        core.scheduler.recompute_kv_load_failures = transfer.kv_load_failure_policy == "recompute"
        wrap_method(core, "collective_rpc", self._collective_rpc)
        wrap_method(core, "reset_prefix_cache", self._reset_prefix_cache)
        wrap_method(core, "reset_encoder_cache", self._reset_encoder_cache)
        identities.encoded_media = core.scheduler.encoder_cache_manager.cached.keys
        wrap_method(core, "add_lora", self._add_lora)
        # A trainer in this process can write weights directly, but calls one of these afterwards.
        for name in ("set_weight_version", "resume_scheduler"):
            wrap_method(core, name, self._after_possible_update)

    def note_possible_update(self) -> None:
        self._may_be_updated = True

    def refresh_identity(self) -> None:
        """Recomputes the model's identity if the weights may have changed.

        Call it only when the engine is about to compute: until then, sleep mode may have unloaded
        the weights.
        """
        if not self._may_be_updated:
            return
        updates = self._on_workers(_inspect, self._update_called, self._other_called)
        self._may_be_updated = self._update_called = self._other_called = False
        version = self._core.get_weight_version()
        self._identities.update(updates, None if version == _NO_VERSION else version)
        self._record_adapters()

    def drain_workers(self, abandoned_before: int) -> None:
        self._on_workers(_drain, abandoned_before)

    def is_paused(self) -> bool:
        return bool(self._core.scheduler.pause_state != PauseState.UNPAUSED)

    def fail_request(self, request: Request, message: str) -> None:
        """Ends the request with an error after this step.

        The caller must then report the request's match as not yet known, so that it does not run.
        """
        # With either field set, vLLM would treat "not yet known" as a miss.
        request.has_failed_kv_load, request.prefix_cache_hit_limit = False, None
        name = request.request_id
        logger.warning("kvferry fails request %r: %s", name, message)
        # vLLM fails the requests in this table after the step, even if no grammar is involved.
        self._core.scheduler.grammar_compile_error_reqs[name] = RequestError("kv_transfer", message)

    def _on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return list(self._core.model_executor.collective_rpc(function, args=args))

    def _record_adapters(self) -> None:
        self._identities.adapters.record_loads(
            reduce(merge_adapters, self._on_workers(_new_adapters))
        )

    def _collective_rpc(
        self, call: Callable[..., Any], method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if method not in _READ_ONLY_CALLS:
            self._may_be_updated = True
            self._update_called |= method in _UPDATE_CALLS
            self._other_called |= method not in _UPDATE_CALLS
        return call(method, *args, **kwargs)

    def _after_possible_update(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._may_be_updated = True
        return call(*args, **kwargs)

    def _add_lora(self, add: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        added = add(*args, **kwargs)
        self._record_adapters()
        return added

    def _reset_encoder_cache(self, reset: Callable[[], None]) -> None:
        reset()
        self._identities.encoder_cache_was_reset()

    def _reset_prefix_cache(
        self,
        reset: Callable[[bool, bool], bool],
        reset_running_requests: bool = False,
        reset_connector: bool = False,
    ) -> bool:
        self._may_be_updated, scheduler = True, self._core.scheduler
        with self._finished_steps():
            if reset_running_requests or not (scheduler.running or scheduler.kv_holding_waiting):
                self._free_blocks()
            if succeeded := reset(reset_running_requests, reset_connector):
                self._identities.prefix_cache_was_reset()
                self._after_reset()
        return succeeded

    @contextmanager
    def _finished_steps(self) -> Iterator[None]:
        """Waits for the steps in flight, and lets vLLM free their blocks meanwhile.

        With a connector and overlapping steps, vLLM frees a request's blocks only after it has
        processed the output of the request's last step. Until then a reset would fail.
        """
        scheduler = self._core.scheduler
        processed = scheduler.processed_step_seq
        if processed < scheduler.sched_step_seq:
            self._core.model_executor.collective_rpc("synchronize_device")
            scheduler.processed_step_seq = scheduler.sched_step_seq
            scheduler._drain_deferred_frees()
        try:
            yield
        finally:
            scheduler.processed_step_seq = processed
