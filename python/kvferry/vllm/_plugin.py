"""The entry point that vLLM calls in each of its processes.

It changes nothing unless an engine's configuration names kvferry, or KVFERRY_TOPK is set.
"""

import os
from functools import cache, wraps
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from .._engine.topk_mode import topk_mode
from ._release import UnsupportedRelease, is_supported
from ._transfer_config import connector_options, remember_failure_policy


def _hook_workers() -> None:
    """Installs the hooks before the weights load; vLLM creates connectors only afterwards."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device: Any = WorkerWrapperBase.init_device

    @wraps(init_device)
    def init_device_with_hooks(wrapper: Any) -> None:
        if configured := connector_options(wrapper.vllm_config.kv_transfer_config):
            from .._engine.options import read_options
            from ._worker_hooks import WorkerHooks

            for options in configured:
                read_options(options)  # Refuse a typo before minutes of loading weights.
            WorkerHooks.install(wrapper.worker)
        init_device(wrapper)
        if (mode := topk_mode()) is not None:
            from ._topk import install

            install(mode)

    WorkerWrapperBase.init_device = init_device_with_hooks  # type: ignore[method-assign]


@cache
def register() -> None:
    if topk_mode() is not None and not is_supported():
        raise UnsupportedRelease()
    # MultiConnector finds the class of a child's stats by the class's own name.
    for name in ("kvferry", "KVFerryConnector"):
        if name not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector(name, __package__, "KVFerryConnector")
    if is_supported():
        remember_failure_policy()
        _hook_workers()


def activate() -> None:
    """Checks vLLM's version and enables the plugin. Runs when an engine names the connector."""
    if not is_supported():
        raise UnsupportedRelease()
    register()
    # The connector needs the plugin in the workers too, which inherit this list.
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvferry" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},kvferry"
