"""The type of each layer, for configs that have no layer_types.

Each function takes the config and the number of layers.
"""

from collections.abc import Callable

from .._checks import invalid_value
from .config import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
INDEXED = "indexed_attention"
LINEAR = "linear_attention"
CONV = "conv"
HYBRID = "hybrid"
MLP = "mlp"
MOE = "moe"

OLDER_NAMES = {
    "attention": FULL,
    "mamba": LINEAR,
    "deepseek_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
}

Pattern = Callable[[Config, int], list[str]]


def uniform(kind: str) -> Pattern:
    return lambda config, count: [kind] * count


def stated_only(config: Config, count: int) -> list[str]:
    raise config.missing("layer_types")


def periodic(kind: str, period: int, field: str | None = None) -> Pattern:
    """Every `period`-th layer has full attention and the rest are `kind`. `field` overrides it."""

    def pattern(config: Config, count: int) -> list[str]:
        every = (config.optional_count(field) if field else None) or period
        return [kind if (layer + 1) % every else FULL for layer in range(count)]

    return pattern


def listed(field: str, others: str) -> Pattern:
    """`field` lists the layers with full attention."""

    def pattern(config: Config, count: int) -> list[str]:
        full = config.layer_numbers(field, range(count))
        return [FULL if layer in full else others for layer in range(count)]

    return pattern


def sliding_if_window(config: Config, count: int) -> list[str]:
    return [SLIDING if config.get("sliding_window") else FULL] * count


def full_unless_switched(config: Config, count: int) -> list[str]:
    """Which layers use_sliding_window affects differs among Qwen's models, and among engines."""
    if config.flag("use_sliding_window"):
        raise invalid_value(
            "use_sliding_window", True, "false, or layer_types to say which layers slide"
        )
    return [FULL] * count


def exaone4(config: Config, count: int) -> list[str]:
    if not config.get("sliding_window"):
        return [FULL] * count
    return periodic(SLIDING, 4, "sliding_window_pattern")(config, count)


def llama4(config: Config, count: int) -> list[str]:
    """Layers with rotary embeddings are chunked. Despite its name, no_rope_layers has 1 there."""
    if "attention_chunk_size" not in config:
        return [FULL] * count
    if config.get("no_rope_layers"):
        flags = config.items("no_rope_layers", count)
        return config.decode("no_rope_layers", flags, {0: FULL, 1: CHUNKED})
    return periodic(CHUNKED, 4, "no_rope_layer_interval")(config, count)


def mimo(config: Config, count: int) -> list[str]:
    flags = config.items("hybrid_layer_pattern", count)
    return config.decode("hybrid_layer_pattern", flags, {0: FULL, 1: SLIDING})


def minimax_m2(config: Config, count: int) -> list[str]:
    if "attn_type_list" not in config:
        return [FULL] * count
    return config.decode("attn_type_list", config.items("attn_type_list", count), {1: FULL})


def minimax_m3(config: Config, count: int) -> list[str]:
    section = config.section("sparse_attention_config")
    flags = section.items("sparse_attention_freq", count)
    return section.decode("sparse_attention_freq", flags, {0: FULL, 1: INDEXED})


def nemotron_h(config: Config, count: int) -> list[str]:
    letters = config.items("hybrid_override_pattern", count)
    meanings = {"M": LINEAR, "*": FULL, "-": MLP, "E": MOE}
    return config.decode("hybrid_override_pattern", letters, meanings)


def kimi_linear(config: Config, count: int) -> list[str]:
    numbers = range(1, count + 1)  # Kimi counts layers from 1.
    linear = config.section("linear_attn_config").layer_numbers("kda_layers", numbers)
    return [LINEAR if number in linear else FULL for number in numbers]
