"""The parts of SGLang's configuration that decide what a cache holds."""

import json
from collections.abc import Iterable
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.radix_attention import RadixAttention

from .._engine.configuration import (
    cache_encoding,
    follows_engine_length,
    model_settings,
    neutral_digest,
)

# SGLang adds these to a model's configuration. They count only if the user has overridden them.
_DERIVED_FIELDS = (
    "type",
    "head_dim",
    "v_head_dim",
    "swa_head_dim",
    "swa_v_head_dim",
    "context_len",
    "encoder_only",
    "language_only",
    "language_model_only",
)
# Each counts if it is not at its default.
_OWN_FIELDS = (
    "modelopt_quant",
    "quantize_and_serve",
    "rl_quant_profile",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "prefill_kv_cache_dequant_dtype",
    "enable_quant_communications",
    "enable_w4a4_mxfp4_megamoe",
    "enable_precise_embedding_interpolation",
    "enable_mamba_cache_stochastic_rounding",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "mamba_ssm_dtype",
    "is_embedding",
)


def configuration_digest(arguments: Any, model: Any) -> str:
    """`model` is SGLang's `ModelConfig`. Some models modify it while they are built."""
    defaults = type(arguments)(model_path="")
    own = {
        name: getattr(arguments, name)
        for name in _OWN_FIELDS
        if getattr(arguments, name) != getattr(defaults, name)
    }
    if follows_engine_length(model.hf_text_config):
        own["context_length"] = model.context_len
    if model.is_draft_model:
        own["draft"] = [arguments.speculative_algorithm, arguments.speculative_draft_kv_cache_dtype]
    overrides = json.dumps(model.model_override_args)
    derived = [name for name in _DERIVED_FIELDS if f'"{name}"' not in overrides]
    settings = model_settings(model.hf_config, model.model_path, model.revision, derived)
    encoding = cache_encoding(resolving_view(arguments).kv_cache_dtype, model.dtype)
    return neutral_digest(settings, model.dtype, model.quantization, encoding, own)


def cache_scales(models: Iterable[tuple[str, Any]]) -> frozenset[tuple[str, float, float]]:
    """Each layer's K and V scales. `models` come with the prefix of their layers' labels."""
    return frozenset(
        (f"{prefix}{layer.layer_id}", _scale(layer.k_scale), _scale(layer.v_scale))
        for prefix, model in models
        for layer in model.modules()
        if isinstance(layer, RadixAttention)
    )


def _scale(scale: Any) -> float:
    return 1.0 if scale is None else float(scale)
