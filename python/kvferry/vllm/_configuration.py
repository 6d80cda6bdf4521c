"""The parts of vLLM's configuration that decide what a cache holds."""

from typing import Any

from vllm.config import VllmConfig

from .._engine.configuration import (
    cache_encoding,
    follows_engine_length,
    model_settings,
    neutral_digest,
)
from .._engine.identity import digest_of
from ._plane_names import layer_label

_MODEL_FIELDS = (
    "quantization_config",
    "model_class_overrides",
    "disable_sliding_window",
)
_CACHE_FIELDS = (
    "kv_cache_dtype_skip_layers",
    "sliding_window_cache_dtype",
    "kv_sharing_fast_prefill",
    "swa_bounded_replay",
)
_STATE_FIELDS = ("mamba_cache_dtype", "mamba_ssm_cache_dtype")
_ATTENTION_FIELDS = ("indexer_kv_dtype", "use_non_causal")
_MEDIA_FIELDS = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_ADAPTER_FIELDS = (
    "lora_dtype",
    "target_modules",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
)


def _pick(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {} if config is None else {name: getattr(config, name) for name in names}


def _chosen(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the fields that are not at their defaults."""
    return {
        name: value
        for name, value in _pick(config, names).items()
        if value != _default(type(config).__pydantic_fields__[name])
    }


def _default(field: Any) -> Any:
    return field.get_default(call_default_factory=True)


def _model_digest(model: Any, cache_dtype: Any, more: dict[str, Any]) -> str:
    own = _chosen(model, _MODEL_FIELDS) | more
    if follows_engine_length(model.hf_text_config):
        own["max_model_len"] = model.max_model_len
    settings = model_settings(model.hf_config, model.hf_config_path or model.model, model.revision)
    encoding = cache_encoding(cache_dtype, model.dtype)
    return neutral_digest(settings, model.dtype, model.quantization, encoding, own)


def draft_model_config(config: VllmConfig) -> Any:
    """The draft's config, or None if it needs no model (n-grams) and so has no cache."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return None if draft is config.model_config else draft


def configuration_digest(config: VllmConfig) -> str:
    """Call it before the model is built, because some models modify their configuration."""
    speculation, draft = config.speculative_config, draft_model_config(config)
    own = _chosen(config.cache_config, _CACHE_FIELDS)
    own |= _chosen(config.attention_config, _ATTENTION_FIELDS)
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        own |= _chosen(config.cache_config, _STATE_FIELDS)
    if speculation is not None and draft is not None:
        own["draft"] = _model_digest(
            draft, speculation.kv_cache_dtype, {"method": speculation.method}
        )
    return _model_digest(config.model_config, config.cache_config.cache_dtype, own)


def media_settings_digest(config: VllmConfig) -> str:
    """Kept out of the model's identity, since a decode engine may lack these settings."""
    model = config.model_config
    return digest_of(
        [model.hf_image_processor_config, _pick(model.multimodal_config, _MEDIA_FIELDS)]
    )


def adapter_settings_digest(config: VllmConfig) -> str:
    return digest_of(_pick(config.lora_config, _ADAPTER_FIELDS))


def cache_scales(config: VllmConfig) -> frozenset[tuple[str, float, float]]:
    """Each fp8 layer's K and V scales. Call it after the model is loaded."""
    return frozenset(
        (layer_label(name, layer), float(layer._k_scale_float), float(layer._v_scale_float))
        for name, layer in config.compilation_config.static_forward_context.items()
        if str(getattr(layer, "kv_cache_dtype", "")).startswith("fp8")
        and hasattr(layer, "_k_scale_float")
    )
