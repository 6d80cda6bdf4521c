"""Follows each of SGLang's ways to change weights in place, in a scheduler's process."""

from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from ._hooks import wrap
from ._staleness import Staleness
from ._weights import Weights

# The formats of `update_weights_from_tensor` whose tensors go whole to the model's loader.
_LOADER_FORMATS = (None, "flattened_bucket")


def follow_updates(scheduler: Any, weights: Weights, staleness: Staleness) -> None:
    def write(bypasses_loader: bool = False) -> None:
        weights.begin_update(bypasses_loader)
        staleness.note_update()

    def end_unless_open(manager: Any) -> None:
        """A session's parts are inspected together, and released weights cannot be read."""
        is_open = manager._session is not None or GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags
        if not is_open and not weights.settled:
            weights.end_update()

    def update(bypasses_loader: Callable[[Any], bool]) -> Callable[..., Any]:
        def around(original: Callable[..., Any], manager: Any, recv_req: Any) -> Any:
            write(bypasses_loader(recv_req))
            result = original(manager, recv_req)
            end_unless_open(manager)
            return result

        return around

    def end_session(original: Callable[..., Any], manager: Any, recv_req: Any) -> Any:
        if manager._session is not None and not manager._session.loaded_weights:
            write(bypasses_loader=True)  # The trainer has written to the parameters itself.
        result = original(manager, recv_req)
        end_unless_open(manager)
        return result

    def resume(original: Callable[..., Any], manager: Any, recv_req: Any) -> Any:
        was_released = GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags
        result = original(manager, recv_req)
        if was_released and GPU_MEMORY_TYPE_WEIGHTS not in manager.offload_tags:
            weights.check_after_resume()
        return result

    def reload(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with weights.reloading() as report:
            result = original(*args, **kwargs)
            report(result[0])
        return result

    def flush(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if flushed := original(*args, **kwargs):
            staleness.note_flush()
        return flushed

    hooks = {
        "begin_weight_update": update(lambda _: False),
        "update_weights_from_disk": update(lambda _: False),
        "update_weights_from_distributed": update(lambda _: False),
        "update_weights_from_ipc": update(lambda _: False),
        "update_weights_from_tensor": update(lambda call: call.load_format not in _LOADER_FORMATS),
        "plugin_weight_update": update(lambda _: True),
        "end_weight_update": end_session,
        "resume_memory_occupation": resume,
    }
    for name, around in hooks.items():
        wrap(SchedulerWeightUpdaterManager, f"{name}(self, recv_req)", around)
    updater = type(scheduler.tp_worker.model_runner.weight_updater)
    wrap(updater, "update_weights_from_disk(self)", reload)
    wrap(type(scheduler), "flush_cache(self)", flush)
