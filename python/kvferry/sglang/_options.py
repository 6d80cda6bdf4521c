"""Reads kvferry's options from SGLang's arguments."""

import json
from functools import cache
from typing import Any

from .._engine.options import ConnectorOptions, read_options

# SGLang has no offers, and chooses by itself what happens to a request whose transfer has failed.
_LACKING = (
    "ttl",
    "offer_share",
    "offer_early",
    "keep_turn_seconds",
    "on_load_failure",
    "trust_other_connectors",
    "secret",
)


def transfers(arguments: Any) -> bool:
    return bool(arguments.disaggregation_transfer_backend == "kvferry")


def options_of(arguments: Any) -> ConnectorOptions:
    """If the engine has another linker, the linker's configuration is not kvferry's."""
    is_ours = arguments.unified_cache_external_linker_backend == "kvferry"
    given = arguments.unified_cache_external_linker_config if is_ours else None
    return _read(json.dumps(given or {}, default=str))


@cache  # Deriving keys from the secret is slow on purpose.
def _read(given: str) -> ConnectorOptions:
    return read_options(json.loads(given), lacking=_LACKING)
