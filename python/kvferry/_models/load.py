"""Finds the model that `--model` names."""

import json
import os
from pathlib import Path
from typing import Any

from .._checks import invalid_value
from .._errors import InvalidArgument
from .presets import PRESETS
from .read import read_model
from .shapes import Model

MAX_CONFIG_BYTES = 16 << 20


def load_model(name: str) -> Model:
    """Loads a preset, a config.json, or a folder that has a config.json."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = Path(name)
    try:
        if path.is_dir():
            path /= "config.json"
        fields = _read_json(path)
        # Older ModelOpt checkpoints ask for an fp8 cache in a file of their own.
        quantization = path.with_name("hf_quant_config.json")
        if not fields.get("quantization_config") and quantization.exists():
            fields["quantization_config"] = _read_json(quantization)
    except OSError as error:
        raise InvalidArgument(
            f"model '{name}' is no preset ({', '.join(PRESETS)}), "
            f"and {error.filename or path} cannot be read: {error.strerror}"
        ) from None
    try:
        # A file name may be any bytes, but a model name must be valid text.
        return read_model(os.fsencode(name).decode(errors="replace"), fields)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"{path}: it is larger than the limit of {MAX_CONFIG_BYTES} B")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path}: it is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid_value(f"{path}: its content", fields, "a JSON object")
    return fields
