"""Finds kvferry in vLLM's `KVTransferConfig`, and makes "recompute" the default failure policy.

vLLM's default is to fail the request, and its configuration does not record whether the user chose
that value.
"""

from functools import wraps
from typing import Any

_NAMES = ("kvferry", "KVFerryConnector")
_OPTION = "on_load_failure"


def connector_options(config: Any) -> list[dict[str, Any]]:
    """The options of each kvferry connector that the configuration names."""
    if config is None:
        return []
    if config.kv_connector != "MultiConnector":
        return [config.kv_connector_extra_config] if config.kv_connector in _NAMES else []
    return [
        child.get("kv_connector_extra_config", {})
        for child in config.kv_connector_extra_config.get("connectors", [])
        if child.get("kv_connector") in _NAMES
    ]


def apply_failure_policy(config: Any) -> None:
    """Sets vLLM's `kv_load_failure_policy` from kvferry's option `on_load_failure`."""
    if options := connector_options(config):
        asked = [each.get(_OPTION) for each in (config.kv_connector_extra_config, *options)]
        config.kv_load_failure_policy = "fail" if "fail" in asked else "recompute"


def remember_failure_policy() -> None:
    """From now on, an explicit `kv_load_failure_policy` of "fail" sets kvferry's own option."""
    from pydantic.dataclasses import rebuild_dataclass
    from vllm.config.kv_transfer import KVTransferConfig

    config_class: Any = KVTransferConfig  # Pydantic adds members that its type lacks.
    # Equal to vLLM's default but a distinct object, so `is` tells it from a user's "fail".
    default = "".join(("fa", "il"))
    config_class.__dataclass_fields__["kv_load_failure_policy"].default = default
    config_class.__pydantic_fields__["kv_load_failure_policy"].default = default
    check = config_class.__post_init__

    @wraps(check)
    def remembering(config: Any) -> None:
        check(config)
        policy = config.kv_load_failure_policy
        if connector_options(config) and policy == "fail" and policy is not default:
            config.kv_connector_extra_config = {_OPTION: "fail"} | config.kv_connector_extra_config
        apply_failure_policy(config)

    config_class.__post_init__ = remembering
    rebuild_dataclass(config_class, force=True)
