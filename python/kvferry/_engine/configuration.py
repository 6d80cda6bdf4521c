"""A digest of the settings that decide what a cache holds. Engines that agree get the same one."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from .identity import digest_of, to_json_value

# The dtype that an engine has chosen counts on its own.
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def _differences(resolved: Any, pristine: Any, ignored: Collection[str]) -> Any:
    """The parts of `resolved` that `pristine` has otherwise. An empty dict if there are none."""
    if not (isinstance(resolved, dict) and isinstance(pristine, dict)):
        return {} if resolved == pristine else [resolved]
    found = {
        name: _differences(resolved.get(name), pristine.get(name), ignored)
        for name in (resolved.keys() | pristine.keys()).difference(ignored)
    }
    return {name: difference for name, difference in found.items() if difference}


def model_settings(
    hf_config: Any, path: str, revision: str | None, derived: Collection[str] = ()
) -> dict[str, Any]:
    """A model's `config.json`, and how the engine's resolved configuration differs from it.

    The resolved one alone would differ between engines, whose classes have other default fields.
    `derived` are the fields that this engine only works out from others.
    """
    try:
        declared, _ = type(hf_config).get_config_dict(
            path, revision=revision, local_files_only=True
        )
        pristine = type(hf_config).from_dict(copy.deepcopy(declared)) if declared else {}
    except Exception:  # A model's class may raise anything. Then every field counts as changed.
        declared, pristine = {}, {}
    ignored = {*_DTYPE_FIELDS, *derived}
    changed = _differences(to_json_value(hf_config), to_json_value(pristine), ignored)
    return {"declared": declared, "changed": changed}


def follows_engine_length(text_config: Any) -> bool:
    """Whether the model's RoPE scales positions by the engine's maximum length."""
    rope = str(getattr(text_config, "rope_parameters", None))
    return "longrope" in rope or "dynamic" in rope


def cache_encoding(cache_dtype: Any, model_dtype: Any) -> str:
    name = str(model_dtype if cache_dtype == "auto" else cache_dtype).removeprefix("torch.")
    return {"fp8": "fp8_e4m3", "bf16": "bfloat16"}.get(name, name)


def neutral_digest(
    model: Mapping[str, Any],
    dtype: Any,
    quantization: str | None,
    encoding: str,
    engine: Mapping[str, Any],
) -> str:
    """`engine` has the settings that only this engine has, if they are not at their defaults."""
    return digest_of(
        {
            "model": model,
            "dtype": dtype,
            "quantization": quantization,
            "encoding": encoding,
            "engine": engine,
        }
    )
