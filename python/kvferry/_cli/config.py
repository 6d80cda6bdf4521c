"""Reads a Hugging Face config.json."""

import json
import os
from pathlib import Path
from typing import Any

from .. import _checks
from .._errors import InvalidArgument
from .families import planes_of
from .models import PRESETS, Model

MAX_CONFIG_BYTES = 16 << 20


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
        return Model(os.fsencode(name).decode(errors="replace"), planes_of(_parse(data)))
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
        inherited = ("model_type", "dtype", "torch_dtype")
        return nested | {name: nested.get(name) or config.get(name) for name in inherited}
    return config
