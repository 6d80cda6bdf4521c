"""The planes that a config's fields describe.

Where transformers would fill in a constant for an absent field, that is an error here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .. import _checks
from .._errors import InvalidArgument
from .models import ITEM_BYTES, PlaneShape, attention, indexer, state

Config = dict[str, Any]

_MAX_COUNT = 65536
# These are the starts of model types.
_CONSTANT_KV_HEADS = ("qwen", "mistral", "mixtral", "ministral", "gemma", "minimax", "llama4")
_DERIVED_HEAD_DIM = ("qwen2", "qwen3_moe", "qwen3_vl_moe", "mistral", "mixtral")
_NEED_LAYER_TYPES = ("qwen3_next", "qwen3_5", "qwen4", "gemma3n", "gemma4", "deepseek_v4")
_ALL_SLIDING = ("mistral", "mixtral", "ministral")
# Published configs of Gemma 2 and 3 leave these out.
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}
_GEMMA_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6}
_UNDESCRIBED = (
    "per_layer_config",
    "global_head_dim",
    "attn_type_list",
    "kv_source_layers",
    "indexer_types",
)


def _optional_count(config: Config, *names: str) -> int | None:
    for name in names:
        value = config.get(name)
        if value is None:
            continue
        if type(value) not in (int, float) or not 1 <= value <= _MAX_COUNT or value != int(value):
            raise _checks.wrong(name, value, f"a whole number from 1 to {_MAX_COUNT}")
        return int(value)
    return None


def _count(config: Config, *names: str) -> int:
    value = _optional_count(config, *names)
    if value is None:
        raise InvalidArgument(f"it has no {names[0]}")
    return value


def _kv_heads(config: Config, family: str) -> int:
    if "num_key_value_heads" not in config and family.startswith(_CONSTANT_KV_HEADS):
        raise InvalidArgument("it has no num_key_value_heads")
    return _optional_count(config, "num_key_value_heads") or (
        1 if config.get("multi_query") else _count(config, "num_attention_heads", "n_head")
    )


def _head_dim(config: Config, family: str) -> int:
    if stated := _optional_count(config, "head_dim"):
        return stated
    constant = family.startswith(_CONSTANT_KV_HEADS) and not family.startswith(_DERIVED_HEAD_DIM)
    if constant and "head_dim" not in config:
        raise InvalidArgument("it has no head_dim")
    heads = _count(config, "num_attention_heads", "n_head")
    hidden = _count(config, "hidden_size", "n_embd")
    if hidden % heads:
        raise InvalidArgument(
            f"it has no head_dim, and hidden_size {hidden} is no multiple of {heads} heads"
        )
    return hidden // heads


def _layer_types(config: Config, family: str, layers: int) -> list[str]:
    stated = config.get("layer_types")
    if stated is not None:
        if not isinstance(stated, list) or len(stated) != layers:
            raise _checks.wrong("layer_types", stated, f"a list of {layers}")
        return [_checks.text(kind, "a value in layer_types") for kind in stated]
    if family in _GEMMA_PERIODS:
        period = _optional_count(config, "sliding_window_pattern") or _GEMMA_PERIODS[family]
        return [
            "sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)
        ]
    if family == "qwen3_next" or (
        family.startswith("qwen3_5") and "full_attention_interval" in config
    ):
        period = _count(config, "full_attention_interval")
        return ["linear_attention" if (i + 1) % period else "full_attention" for i in range(layers)]
    if (
        family == "minimax"
        or family.startswith(_NEED_LAYER_TYPES)
        or config.get("use_sliding_window")
    ):
        raise InvalidArgument("it has no layer_types")
    sliding = family.startswith(_ALL_SLIDING) and config.get("sliding_window")
    return ["sliding_attention" if sliding else "full_attention"] * layers


def _gated_delta_net(config: Config, layers: Sequence[int], dtype: str) -> Iterator[PlaneShape]:
    key_heads, value_heads, key_dim, value_dim, width = (
        _count(config, f"linear_{name}")
        for name in (
            "num_key_heads",
            "num_value_heads",
            "key_head_dim",
            "value_head_dim",
            "conv_kernel_dim",
        )
    )
    earlier = max(1, width - 1)
    yield state("ssm", layers, key_dim * value_dim, value_heads, "float32")
    yield state("conv_q", layers, earlier * key_dim, key_heads, dtype)
    yield state("conv_k", layers, earlier * key_dim, key_heads, dtype)
    yield state("conv_v", layers, earlier * value_dim, value_heads, dtype)


def _latent(config: Config, family: str, layers: int, dtype: str) -> Iterator[PlaneShape]:
    width = _count(config, "kv_lora_rank") + _count(config, "qk_rope_head_dim")
    yield PlaneShape("latent", range(layers), width, dtype=dtype)
    if family == "deepseek_v32" or config.get("index_head_dim"):
        yield from indexer(range(layers), _count(config, "index_head_dim"))


def _by_layer(config: Config, family: str, layers: int, dtype: str) -> Iterator[PlaneShape]:
    kinds = _layer_types(config, family, layers)
    if config.get("num_kv_shared_layers"):  # The last layers read earlier ones' caches.
        kinds = kinds[: -_count(config, "num_kv_shared_layers")]

    def having(*wanted: str) -> Sequence[int]:
        found = tuple(i for i, kind in enumerate(kinds) if kind in wanted)
        return range(len(found)) if found == tuple(range(len(found))) else found

    whole = ("full_attention", "chunked_attention", "indexed_attention")
    known = (*whole, "sliding_attention", "linear_attention")
    for kind in kinds or ["none"]:
        if kind not in known:
            raise _checks.wrong("a value in layer_types", kind, " or ".join(known))
    pair = attention(layers, _kv_heads(config, family), _head_dim(config, family), dtype)
    if own := having(*whole):
        yield from (replace(plane, layers=own) for plane in pair)
    if own := having("sliding_attention"):
        window = _count(config, "sliding_window")
        yield from (replace(p, name=f"{p.name}_window", layers=own, window=window) for p in pair)
    if own := having("indexed_attention"):
        yield PlaneShape("index_key", own, _count(config, "index_head_dim"), dtype=dtype)
    if own := having("linear_attention"):
        yield from _gated_delta_net(config, own, dtype)


def _sparse_attention(config: Config) -> Config:
    """MiniMax M3 may say in a section of its own which layers have index keys."""
    section = config.get("sparse_attention_config") or {}
    flags = section.get("sparse_attention_freq", []) if isinstance(section, dict) else None
    if not isinstance(flags, list):
        raise _checks.wrong("sparse_attention_config", section, "an object with a list of flags")
    kinds = ["indexed_attention" if flag else "full_attention" for flag in flags]
    return {
        "layer_types": config.get("layer_types") or kinds or None,
        "index_head_dim": section.get("sparse_index_dim", config.get("index_head_dim")),
    }


def planes_of(config: Config) -> tuple[PlaneShape, ...]:
    family = _checks.text(config.get("model_type") or "", "model_type")
    if family in _GEMMA_PERIODS:
        config = _GEMMA_DEFAULTS | config
    config = config | _sparse_attention(config)
    for name in _UNDESCRIBED:
        if config.get(name):
            raise InvalidArgument(
                f"it has {name}, whose cache kvferry cannot work out; use a preset"
            )
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if not isinstance(dtype, str) or dtype not in ITEM_BYTES:
        raise _checks.wrong("dtype", dtype, " or ".join(ITEM_BYTES))
    layers = _count(config, "num_hidden_layers", "n_layer", "num_layers")
    latent = config.get("kv_lora_rank") or family.startswith(
        ("deepseek_v2", "deepseek_v3", "mistral4", "mistral_large4")
    )
    return tuple((_latent if latent else _by_layer)(config, family, layers, dtype))
