"""Finds unread config fields whose names suggest that they change the cache.

New releases of a known model type add such fields, and ignoring one would give a wrong size.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from .config import Config

# A field's name is split into words at underscores and dots.
_CACHE_WORDS = """
    attention attn cache chunk cla compress compressed compression compressor conv cross dsa
    encoder head heads hybrid index indexer kda kv latent layer layers linear loop loops mamba mla
    nsa pattern query recurrent skip sliding sparse ssm state swa window windows
"""
# These words overrule those above: the field is about arithmetic, training, or another part of
# the model. Draft layers (mtp, nextn) are left out of the size.
_OTHER_WORDS = """
    act activation audio bias dropout eps epsilon expert experts ffn fp32 gate image init
    initializer lm loss mlp moe mtp multiplier multipliers nextn norm layernorm output pdrop rope
    rotary scalar scale scaling softcapping temperature theta video vision
"""
_HARMLESS_FIELDS = (
    "*_token_index",
    "*_per_layer_input",
    "*attn_implementation*",
    "*num_attention_heads",
    "cache_implementation",
    "chunk_size",
    "chunk_size_feed_forward",
    "decoder_sparse_step",
    "linear_a_log_*",
    "linear_allow_neg_eigval",
    "linear_dt_*",
    "mamba_chunk_size",
    "mamba_dt_*",
    "mla_use_nope",
    "n_head",
    "num_ln_in_parallel_attn",
    "num_dense_layers",
    "parallel_attn",
    "use_bidirectional_attention",
    "use_cache",
    "use_flash_attn",
    "use_mamba_kernels",
)


def unknown_fields(config: Config, ignored: Iterable[str] = ()) -> list[str]:
    harmless = (*_HARMLESS_FIELDS, *ignored)
    return [
        name
        for name in config.unread()
        if _may_change_cache(name) and not any(fnmatchcase(name, glob) for glob in harmless)
    ]


def _may_change_cache(name: str) -> bool:
    words = set(name.lower().replace(".", "_").split("_"))
    return not words.isdisjoint(_CACHE_WORDS.split()) and words.isdisjoint(_OTHER_WORDS.split())
