"""The model types whose cache kvferry knows, and how each one's config is read.

To add one, put it in `_GROUPS`. tests/python/test_config_oracle.py compares it with transformers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from . import attention_layers as attention
from . import deepseek_v4
from . import layer_patterns as patterns
from . import recurrent_layers as recurrent
from .config import Config
from .layer_patterns import CHUNKED, CONV, FULL, HYBRID, INDEXED, LINEAR, MLP, MOE, SLIDING
from .shapes import Layers, Planes

LayerReader = Callable[[Config, Layers], Planes]


@dataclass(frozen=True)
class ModelType:
    """How to read the config of one family of models."""

    readers: Mapping[str, LayerReader]
    """The reader for each layer type that the model may have."""
    pattern: patterns.Pattern = field(default=patterns.uniform(FULL))
    required: tuple[str, ...] = ()
    """Fields that must be present: transformers defaults them to one specific model's value."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """transformers' values for fields that published configs leave out."""
    ignored: tuple[str, ...] = ()
    """Shell patterns for fields that may stay unread, because other fields decide the cache."""
    shares_layers: bool = False
    """Whether the last num_kv_shared_layers layers read earlier layers' caches."""
    block_tokens: int = 16


def _no_cache(config: Config, layers: Layers) -> Planes:
    return ()


def _requiring(base: ModelType, *fields: str) -> ModelType:
    return replace(base, required=fields)


_KV_HEADS = ("num_key_value_heads",)
_SHAPE = ("num_key_value_heads", "head_dim")
_WINDOW_FIELDS = ("sliding_window", "sliding_window_pattern", "_sliding_window_pattern")
# Latent attention expands its one cached vector to heads of these sizes.
_LATENT_FIELDS = (
    "num_key_value_heads",
    "head_dim",
    "qk_head_dim",
    "qk_nope_head_dim",
    "v_head_dim",
)
# These fields affect how an indexer queries and selects, not what it stores.
_INDEXER_FIELDS = ("index_n_heads", "index_topk")

_LLAMA = ModelType({FULL: attention.full})
_WINDOWED = ModelType(
    {FULL: attention.full, SLIDING: attention.sliding},
    patterns.sliding_if_window,
    ignored=_WINDOW_FIELDS,
)
_MISTRAL = replace(_WINDOWED, required=_KV_HEADS, defaults={"sliding_window": 4096})
_QWEN = replace(
    _WINDOWED,
    pattern=patterns.full_unless_switched,
    required=_KV_HEADS,
    ignored=("sliding_window", "use_sliding_window", "max_window_layers"),
)
_GEMMA = replace(
    _WINDOWED,
    defaults={"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096},
    ignored=(*_WINDOW_FIELDS, "sliding_window_size"),
)
_EVERY_FOURTH_FULL = replace(
    _WINDOWED, pattern=patterns.periodic(SLIDING, 4, "sliding_window_pattern")
)
_LATENT = ModelType({FULL: attention.latent}, ignored=_LATENT_FIELDS)
_INDEXED_LATENT = ModelType(
    {INDEXED: attention.indexed_latent},
    patterns.uniform(INDEXED),
    ignored=(*_LATENT_FIELDS, *_INDEXER_FIELDS),
)
_GATED_DELTA_NET = ModelType(
    {FULL: attention.full, LINEAR: recurrent.gated_delta_net},
    patterns.periodic(LINEAR, 4, "full_attention_interval"),
    required=_SHAPE,
    ignored=("full_attention_interval",),
)

# Each key is a space-separated list of model types. A `_text` suffix is dropped before lookup.
_GROUPS = {
    "llama apertus arcee cohere granite granitemoe granitemoeshared hunyuan_v1_dense "
    "hunyuan_v1_moe nemotron olmo olmo2 olmoe phi": replace(
        _LLAMA,
        # Hunyuan's factor has no effect without use_cla.
        ignored=("cla_share_factor",),
    ),
    "ernie4_5_moe exaone glm4_moe glm4v glm4v_moe qwen3_vl_moe": _requiring(_LLAMA, *_KV_HEADS),
    "ernie4_5 gemma glm glm4 hy_v3 internlm3 qwen3_vl seed_oss solar_open": _requiring(
        _LLAMA, *_SHAPE
    ),
    "internlm2 minicpm": ModelType({FULL: attention.grouped_query}),
    "bloom gpt2 gpt_neox gptj opt": ModelType({FULL: attention.multi_head}),
    "gpt_bigcode": ModelType({FULL: attention.multi_query}, defaults={"multi_query": True}),
    "falcon": ModelType({FULL: attention.falcon}, defaults={"multi_query": True}),
    "chatglm": ModelType({FULL: attention.chatglm}, ignored=("multi_query_group_num",)),
    "nemotron-nas": ModelType({FULL: attention.nemotron_nas}),
    "minimax_m2": ModelType({FULL: attention.full}, patterns.minimax_m2, required=_SHAPE),
    # Sliding windows
    "phi3": _WINDOWED,
    "mixtral phimoe starcoder2": _requiring(_WINDOWED, *_KV_HEADS),
    "ministral3": _requiring(_WINDOWED, *_SHAPE),
    "mistral ministral": _MISTRAL,
    "mimo qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3_moe smollm3": _QWEN,
    "qwen3": _requiring(_QWEN, *_SHAPE),
    "cohere2": replace(_EVERY_FOURTH_FULL, ignored=(*_WINDOW_FIELDS, "layer_switch")),
    "olmo3": replace(_WINDOWED, pattern=patterns.periodic(SLIDING, 4)),
    "exaone4 exaone_moe": replace(_MISTRAL, pattern=patterns.exaone4),
    "gpt_oss": replace(_WINDOWED, pattern=patterns.periodic(SLIDING, 2), required=_SHAPE),
    "gemma2": replace(_GEMMA, pattern=patterns.periodic(SLIDING, 2)),
    "gemma3": replace(_GEMMA, pattern=patterns.periodic(SLIDING, 6, "sliding_window_pattern")),
    "gemma3n": replace(
        _WINDOWED,
        pattern=patterns.periodic(SLIDING, 5),
        required=(*_SHAPE, "num_kv_shared_layers"),
        shares_layers=True,
    ),
    "gemma4 gemma4_unified": ModelType(
        {FULL: attention.gemma4_full, SLIDING: attention.sliding},
        patterns.stated_only,
        required=_SHAPE,
        ignored=("attention_k_eq_v", "global_head_dim", "num_global_key_value_heads"),
        shares_layers=True,
    ),
    "llama4": ModelType(
        {FULL: attention.full, CHUNKED: attention.chunked},
        patterns.llama4,
        required=_SHAPE,
        defaults={"attention_chunk_size": 8192},
    ),
    "mimo_v2 mimo_v2_flash": ModelType(
        {FULL: attention.mimo_full, SLIDING: attention.mimo_sliding},
        patterns.mimo,
        required=_KV_HEADS,
        ignored=("sliding_window", "attention_chunk_size", "hybrid_layer_pattern"),
    ),
    # Latent and sparse attention
    "deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2 minicpm3 mistral4": _LATENT,
    "deepseek_v32 glm_moe_dsa": _INDEXED_LATENT,
    "mistral_large4": replace(_INDEXED_LATENT, readers={INDEXED: attention.shared_indexed_latent}),
    "deepseek_v4": ModelType(
        {kind: partial(deepseek_v4.read, kind) for kind in deepseek_v4.RATIOS},
        deepseek_v4.layer_types,
        ignored=(*_INDEXER_FIELDS, "compress_ratios", "num_hash_layers"),
        block_tokens=deepseek_v4.BLOCK_TOKENS,
    ),
    "minimax_m3 minimax_m3_vl": ModelType(
        {FULL: attention.full, INDEXED: attention.indexed},
        patterns.minimax_m3,
        required=_SHAPE,
        ignored=(
            "index_head_dim",
            "index_n_heads",
            "*_block_size",
            "*_topk_blocks",
            "*_local_block*",
            "*.sparse_attention_freq",
            "*.sparse_init_block",
            "*.sparse_num_index_heads",
            "*.sparse_score_type",
        ),
    ),
    # Recurrent state
    "qwen3_next qwen3_5 qwen3_5_moe": _GATED_DELTA_NET,
    "olmo_hybrid": replace(_GATED_DELTA_NET, pattern=patterns.stated_only, required=()),
    "kimi_linear": ModelType(
        {FULL: attention.latent, LINEAR: recurrent.kimi_delta_attention},
        patterns.kimi_linear,
        ignored=(*_LATENT_FIELDS, "*.full_attn_layers", "*.kda_layers", "attn_res_block_size"),
    ),
    "mamba2": ModelType({LINEAR: recurrent.mamba2}, patterns.uniform(LINEAR)),
    "nemotron_h": ModelType(
        {FULL: attention.full, LINEAR: recurrent.nemotron_mamba2, MLP: _no_cache, MOE: _no_cache},
        patterns.nemotron_h,
        required=_KV_HEADS,
        defaults={"head_dim": 128},
        ignored=("hybrid_override_pattern", "mamba_expand"),
    ),
    "bamba": ModelType(
        {FULL: attention.full, LINEAR: recurrent.bamba_mamba2},
        patterns.listed("attn_layer_indices", LINEAR),
        required=_KV_HEADS,
    ),
    "granitemoehybrid": ModelType(
        {FULL: attention.full, LINEAR: recurrent.bamba_mamba2},
        patterns.stated_only,
        # Its models without Mamba layers have these too.
        ignored=("mamba_d_*", "mamba_n_*", "mamba_expand"),
    ),
    "falcon_h1": ModelType(
        {HYBRID: recurrent.mamba2_and_attention},
        patterns.uniform(HYBRID),
        required=(*_KV_HEADS, "mamba_d_ssm"),
        ignored=("mamba_expand",),
    ),
    "lfm2 lfm2_moe": ModelType(
        {FULL: attention.full, CONV: recurrent.short_convolution},
        patterns.listed("full_attn_idxs", CONV),
        required=_KV_HEADS,
        ignored=("full_attn_idxs", "num_heads", "conv_dim_out"),
    ),
}
MODEL_TYPES = {name: kind for names, kind in _GROUPS.items() for name in names.split()}


def by_standard_fields(config: Config) -> ModelType:
    """For a config without model_type. Only fields that mean the same everywhere are read."""
    if "kv_lora_rank" in config:
        return _INDEXED_LATENT if "index_head_dim" in config else _LATENT
    if config.flag("multi_query"):
        return ModelType({FULL: attention.multi_query})
    readers = {**_WINDOWED.readers, INDEXED: attention.indexed, LINEAR: recurrent.gated_delta_net}
    # Some models apply a window to every layer, some to a few and some to none.
    windowed = config.get("sliding_window")
    pattern = patterns.stated_only if windowed else patterns.uniform(FULL)
    return ModelType(readers, pattern, shares_layers=True)
