"""The entry point that vLLM calls in each of its processes.

It changes nothing for an engine whose configuration does not name kvferry.
"""

import os
from functools import cache, wraps
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from ._transfer_config import connector_options, remember_failure_policy

_SUPPORTED = "0.36"


def _is_supported() -> bool:
    return bool(vllm.__version__.startswith(f"{_SUPPORTED}."))


def _hook_workers() -> None:
    """Installs `WorkerHooks` before the weights load; vLLM creates connectors only afterwards."""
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

    WorkerWrapperBase.init_device = init_device_with_hooks  # type: ignore[method-assign]


@cache
def register() -> None:
    # MultiConnector finds the class of a child's stats by the class's own name.
    for name in ("kvferry", "KVFerryConnector"):
        if name not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector(name, __package__, "KVFerryConnector")
    if _is_supported():
        remember_failure_policy()
        _hook_workers()


def activate() -> None:
    """Checks vLLM's version and enables the plugin. Runs when an engine names the connector."""
    if not _is_supported():
        raise ImportError(
            f"kvferry's connector supports vLLM {_SUPPORTED}, and this is {vllm.__version__}; "
            f"run `pip install 'vllm=={_SUPPORTED}.*'`, or find a kvferry release for this one"
        )
    register()
    # The connector needs the plugin in the workers too, which inherit this list.
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "kvferry" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},kvferry"
