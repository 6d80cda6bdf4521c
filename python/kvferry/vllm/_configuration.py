"""The parts of vLLM's configuration that decide what a cache holds."""

from typing import Any

from vllm.config import VllmConfig

from .._engine.identity import digest_of

_MODEL_FIELDS = (
    "hf_config",
    "dtype",
    "quantization",
    "quantization_config",
    "model_class_overrides",
    "disable_sliding_window",
)
_CACHE_FIELDS = (
    "kv_cache_dtype_skip_layers",
    "sliding_window_cache_dtype",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_sharing_fast_prefill",
    "swa_bounded_replay",
)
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


def _model(model: Any) -> dict[str, Any]:
    rope = str(getattr(model.hf_text_config, "rope_parameters", None))
    # These two RoPE types scale positions by the engine's maximum length.
    follows_length = "longrope" in rope or "dynamic" in rope
    return _pick(model, _MODEL_FIELDS) | {"max_model_len": follows_length and model.max_model_len}


def _encoding(cache_dtype: Any, model: Any) -> str:
    name = str(model.dtype).removeprefix("torch.") if cache_dtype == "auto" else str(cache_dtype)
    return "fp8_e4m3" if name == "fp8" else name


def draft_model_config(config: VllmConfig) -> Any:
    """The draft's config, or None if it needs no model (n-grams) and so has no cache."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return None if draft is config.model_config else draft


def configuration_digest(config: VllmConfig) -> str:
    """Call it before the model is built, because some models modify their configuration."""
    speculation, draft = config.speculative_config, draft_model_config(config)
    draft_fields = None
    if speculation is not None and draft is not None:
        draft_fields = [_model(draft), speculation.method, speculation.kv_cache_dtype]
    return digest_of(
        {
            "model": _model(config.model_config),
            "encoding": _encoding(config.cache_config.cache_dtype, config.model_config),
            "cache": _pick(config.cache_config, _CACHE_FIELDS),
            "attention": _pick(config.attention_config, _ATTENTION_FIELDS),
            "draft": draft_fields,
        }
    )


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
        (name, float(layer._k_scale_float), float(layer._v_scale_float))
        for name, layer in config.compilation_config.static_forward_context.items()
        if str(getattr(layer, "kv_cache_dtype", "")).startswith("fp8")
        and hasattr(layer, "_k_scale_float")
    )
