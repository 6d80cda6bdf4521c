"""Reads a cache's shape from a Hugging Face config.json."""

import json
import os
from pathlib import Path
from typing import Any

from .. import _checks
from .._errors import InvalidArgument
from .models import ITEM_BYTES, PRESETS, Model, PlaneShape, attention, indexer

MAX_CONFIG_BYTES = 16 << 20
_MAX_COUNT = 65536


def load_model(name: str) -> Model:
    """A preset, a config.json, or a folder that has one."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = Path(name)
    try:
        if path.is_dir():
            path /= "config.json"
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InvalidArgument(
            f"model '{name}' is no preset ({', '.join(PRESETS)}), "
            f"and {path} cannot be read: {error.strerror}"
        ) from None
    try:
        # A file's name may be any bytes, and a model's must be text.
        return Model(os.fsencode(name).decode(errors="replace"), _planes(_parse(data)))
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"it is larger than the limit of {MAX_CONFIG_BYTES} B")
    try:
        # Only ASCII names and numbers matter, so text in a legacy encoding may be garbled.
        config = json.loads(data.decode(json.detect_encoding(data), "replace"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise _checks.wrong("its content", config, "a JSON object")
    nested = config.get("text_config")
    if isinstance(nested, dict):
        outer = {name: config.get(name) for name in ("dtype", "torch_dtype")}
        return outer | {name: value for name, value in nested.items() if value is not None}
    return config


def _optional_count(config: dict[str, Any], *names: str) -> int | None:
    for name in names:
        value = config.get(name)
        if value is None:
            continue
        if type(value) not in (int, float) or not 1 <= value <= _MAX_COUNT or value != int(value):
            raise _checks.wrong(name, value, f"a whole number from 1 to {_MAX_COUNT}")
        return int(value)
    return None


def _count(config: dict[str, Any], *names: str) -> int:
    value = _optional_count(config, *names)
    if value is None:
        raise InvalidArgument(f"it has no {names[0]}")
    return value


def _head_dim(config: dict[str, Any], heads: int) -> int:
    if stated := _optional_count(config, "head_dim"):
        return stated
    hidden = _count(config, "hidden_size", "n_embd")
    if hidden % heads:
        raise InvalidArgument(
            f"it has no head_dim, and hidden_size {hidden} is no multiple of {heads} heads"
        )
    return hidden // heads


def _planes(config: dict[str, Any]) -> tuple[PlaneShape, ...]:
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if not isinstance(dtype, str) or dtype not in ITEM_BYTES:
        raise _checks.wrong("dtype", dtype, " or ".join(ITEM_BYTES))
    layers = _count(config, "num_hidden_layers", "n_layer", "num_layers")
    if rank := _optional_count(config, "kv_lora_rank"):
        latent = PlaneShape(
            "latent", range(layers), rank + _count(config, "qk_rope_head_dim"), dtype=dtype
        )
        index_dim = _optional_count(config, "index_head_dim")
        return (latent, *(indexer(range(layers), index_dim) if index_dim else ()))
    heads = _count(config, "num_attention_heads", "n_head")
    kv_heads = _optional_count(config, "num_key_value_heads") or (
        1 if config.get("multi_query") else heads
    )
    return attention(layers, kv_heads, _head_dim(config, heads), dtype)
