"""Reads KVFERRY_TOPK, which routes an engine's sparse indexer to `kv.topk`."""

import os
from typing import Literal

from .._errors import InvalidArgument

TopkMode = Literal["default", "deterministic"]

ANNOUNCEMENT = "kvferry selects the sparse indexer's top-k, in its %s mode"

_MODES: dict[str, TopkMode | None] = {
    "": None,
    "0": None,
    "1": "default",
    "deterministic": "deterministic",
}


def topk_mode() -> TopkMode | None:
    """None if the engine keeps its own kernels."""
    if (value := os.environ.get("KVFERRY_TOPK", "")) not in _MODES:
        raise InvalidArgument(f"KVFERRY_TOPK is {value!r}; expected 0, 1 or deterministic")
    return _MODES[value]
